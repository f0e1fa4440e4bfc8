"""The script that records what a release offers. Run it against that release, never to pass a test:

    mkdir /tmp/release && git archive 7f576cd | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release/src:tests python -m compatibility.record

Stored outputs are made only where they are missing. They name the folder that they were made in,
so that is /tmp/tokenmill, which must not exist.
"""

import inspect
import json
import os
import re
import shutil
from itertools import islice
from pathlib import Path

from compatibility import cases, surface

import tokenmill

SCRATCH = Path("/tmp/tokenmill")
PROTOCOLS = ("__len__", "__iter__", "__next__", "__getitem__", "__call__")


def save(name, content):
    text = json.dumps(content, indent=1, ensure_ascii=False)
    text = re.sub(r'\{\s+("kind": "[A-Z_]+"[^{}]*?)\s+\}', lambda m: " ".join(m[0].split()), text)
    (cases.HERE / f"{name}-{cases.RELEASE}.json").write_text(text + "\n", encoding="utf-8")


def store_outputs():
    shutil.copytree(cases.STORED, SCRATCH, dirs_exist_ok=True)
    for name, line in cases.STORED_COMMANDS.items():
        if not Path(name).exists():
            cases.run(f"{line} -o {name}")
    shutil.copytree(SCRATCH, cases.STORED, dirs_exist_ok=True)
    tokenmill.model.merge("adapter", "merged")
    loader = tokenmill.Loader(tokenmill.open_dataset("dataset"), batch_size=4, seed=9)
    list(islice(loader, 5))
    return {
        "loader state": loader.state_dict(),
        "next batches": cases.digest_batches(islice(loader, 20)),
        "extended ids": tokenmill.Tokenizer.load("extended").encode(cases.SAMPLE),
        "merged logits": [round(logit, 5) for logit in cases.merged_logits("merged")],
    }


def describe_api():
    objects, names = surface.instances(cases.STORED / "dataset"), surface.public_names()
    members = [
        f"{owner}.{name}"
        for owner, instance in objects.items()
        for name in dir(instance)
        if name in PROTOCOLS or not name.startswith("_")
    ]
    functions = {}
    for name in [*names, *members]:
        found = surface.find(name, objects)
        if inspect.isroutine(found) or name.rpartition(".")[2] in objects:
            fields = surface.result_fields(found)
            functions[name] = {"parameters": surface.parameters(found), "result": fields}
    return {"names": names, "members": members, "functions": functions}


def describe_command(text):
    choices = re.findall(r"^  (--[\w-]+) [\[<]([\w-]+(?:\|[\w-]+)+)", text, re.MULTILINE)
    return {
        "arguments": [
            w for w in cases.usage_words(text) if w not in ("OPTIONS", "COMMAND", "ARGS")
        ],
        "flags": [" ".join(spellings) for spellings in cases.flags(text)],
        "choices": dict(choices),
    }


if __name__ == "__main__":
    SCRATCH.mkdir()
    try:
        os.chdir(SCRATCH)
        save("stored", store_outputs())
        save("api", describe_api())
        seen = cases.observe(SCRATCH / "cases")
    finally:
        shutil.rmtree(SCRATCH)
    errors = [case["error"] for case in seen["cases"].values() if "error" in case]
    assert not errors, "\n".join(errors)
    save("commands", {name: describe_command(each["text"]) for name, each in seen["help"].items()})
    save("cases", seen["cases"])
