#!/bin/sh
# Read the exports back with the trainers' own code, each trainer in an environment of its own.
# Usage: tests/export/real_readers.sh [TRAINER...]
set -eu
cd "$(dirname "$0")/../.."
root=${READERS_VENV:-.venv-readers}
[ $# -gt 0 ] || set -- trl llamafactory axolotl megatron megatron_bridge olmo mds litgpt datatrove

python() { "$root/$name/bin/python" "$@"; }
packages() { python -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
pip() { python -m pip install --quiet --no-compile --no-warn-conflicts "$@"; }
install() { pip torch==2.13.0 "$@"; }
# Without the GPU kernels, web interfaces and cloud clients that it asks for.
install_alone() { pip --no-deps --ignore-requires-python "$@"; }

install_base() { install -e . hypothesis pytest pyyaml; }
install_trl() { install trl==1.20.0; }
install_llamafactory() {
    install accelerate==1.11.0 datasets==4.0.0 peft==0.18.1 transformers==5.6.0 trl==0.24.0 \
        einops fire matplotlib omegaconf pillow psutil pydantic scipy tiktoken torchdata==0.11.0
    install_alone llamafactory==0.9.5 torchaudio==2.11.1
}
install_axolotl() {
    install accelerate==1.15.0 datasets==5.0.1 peft==0.21.2 transformers==5.20.1 trl==1.14.1 \
        addict art colorama einops evaluate fastcore fire mistral-common==1.12.0 numba \
        nvidia-ml-py posthog==6.7.11 pydantic python-dotenv scipy wandb
    install_alone axolotl==0.21.0 axolotl-contribs-lgpl==0.0.7 axolotl-contribs-mit==0.0.6 \
        bitsandbytes==0.50.2 torchao==0.18.0
}
install_megatron() { install megatron-core==0.16.1; }
install_megatron_bridge() {
    install datasets omegaconf transformers==5.21.1 triton
    # megatron-core has wheels for Python 3.12 alone, and none of its compiled code is needed.
    install_alone --target "$(packages)" --upgrade --python-version 3.12 --only-binary :all: \
        megatron-bridge==0.8.0 megatron-core==0.21.0
}
install_olmo() { install ai2-olmo-core==3.0.0; }
install_mds() {
    install brotli catalogue python-snappy zstd 'datasets<3.7' 'transformers<5' \
        coolname einops importlib-metadata 'mlflow-skinny<3' mosaicml-cli==0.7.5 omegaconf pillow \
        psutil py-cpuinfo tabulate tenacity torchmetrics
    install_alone llm-foundry==0.22.0 mosaicml==0.32.1 mosaicml-streaming==0.13.0 \
        torchvision==0.29.1
}
install_litgpt() {
    install litgpt==0.5.13 boto3 obstore requests tifffile
    install_alone litdata==0.2.76
}
install_datatrove() { install datatrove==0.10.1; }

# All share the base's torch and tokenmill. Delete an environment to have it made again.
prepare() {
    name=$1
    if [ ! -e "$root/$name/ready" ]; then
        "${PYTHON:-python3}" -m venv "$root/$name"
        [ "$name" = base ] || echo "import site; site.addsitedir('$base')" >"$(packages)/base.pth"
        "install_$name"
        touch "$root/$name/ready"
    fi
}

prepare base
base=$(packages)
failed=
for trainer; do
    prepare "$trainer"
    # No trainer may report its use, or ask a server for anything.
    DO_NOT_TRACK=1 HF_HUB_OFFLINE=1 LITDATA_DISABLE_VERSION_CHECK=1 WANDB_MODE=disabled \
        PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
        "$root/$trainer/bin/python" -m pytest -q "tests/export/trainers/check_$trainer.py" ||
        failed="$failed $trainer"
done
[ -z "$failed" ] || { echo "Failed:$failed" >&2; exit 1; }
