"""Check that a model trained on these chats can be served, and make the tokenizer to serve it with.

A served model must be prompted with the template that it was trained on, and generation must stop
at the token that it learnt to end its turns with. The checks render short probe conversations.
"""

import json
from typing import NamedTuple

import msgspec

from tokenmill.chat.examples import Chat
from tokenmill.chat.mask.template import PREFIX_VARIABLE, ChatTemplate, tokenizer_variables
from tokenmill.chat.mask.tokens import Masker
from tokenmill.chat.read.values import common_prefix_length
from tokenmill.chat.samples import SampleMaker, SampleOptions
from tokenmill.core.errors import RecordError, TokenmillError
from tokenmill.core.progress import warn
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.auto_tokenizer import PROBE_CHAT
from tokenmill.tokenizer.files.names import CONFIG_FILE, GENERATION_FILE
from tokenmill.tokenizer.training_config import with_training_config

# The indices of the assistant's two messages in `PROBE_CHAT`.
_FIRST_PROBE_TURN = 1
_LAST_PROBE_TURN = 3
_DIFFERING_CHARACTERS_SHOWN = 40


class TurnEnd(NamedTuple):
    """The tokens with which a template ends an assistant's turn.

    Attributes:
        ids: The trained ids that follow the words of an answer. There may be none.
        stop_id: The one of them at which generation should stop, or None if none is suitable.
    """

    ids: list[int]
    stop_id: int | None


def turn_end(tokenizer: Tokenizer, options: SampleOptions) -> TurnEnd | None:
    """Return the tokens that the chat template in `options` puts at the end of an assistant's turn.

    The result has `ids`, the trained ids after the answer's last word, and `stop_id`, the one at
    which generation should stop. That is the first which the tokenizer lists as a stop token, or
    else the last if it is a marker such as `<|im_end|>`, or else None. The whole result is None if
    a made-up chat cannot be rendered or masked.
    """
    tokenizer = tokenizer.for_workload("tiny")
    options = msgspec.structs.replace(options, train_on="assistant", per_turn=False)
    try:
        # Where it is the next role's marker that ends a turn, the last turn has no ending.
        ids = _ids_after_answer(tokenizer, options, _LAST_PROBE_TURN)
        if not ids:
            ids = _ids_after_answer(tokenizer, options, _FIRST_PROBE_TURN)
    except TokenmillError:
        return None
    for token_id in ids:
        if token_id in tokenizer.stop_ids:
            return TurnEnd(ids, token_id)
    whole_token_ids = set(map(tokenizer.token_to_id, tokenizer.file_kind.whole_tokens()))
    if ids and ids[-1] in whole_token_ids:
        return TurnEnd(ids, ids[-1])
    return TurnEnd(ids, None)


def _ids_after_answer(tokenizer: Tokenizer, options: SampleOptions, turn: int) -> list[int]:
    """Return the trained ids that follow the last word of an answer in a made-up chat.

    `turn` is the index of an assistant message in `PROBE_CHAT`. Raises TokenmillError if that chat
    cannot be rendered or masked.
    """
    maker = SampleMaker(tokenizer, options, use_fast_paths=False)
    sample = maker.sample(Chat(PROBE_CHAT, [turn], tools=None))
    masked = Masker(tokenizer, eos_id=None).mask([sample])
    trained_ids = masked.ids[masked.mask]
    trained_bytes = tokenizer.byte_table.joined_bytes(trained_ids)
    token_ends = tokenizer.byte_table.byte_offsets(trained_ids)[1:]
    last_word = PROBE_CHAT[turn]["content"].split()[-1].encode()
    answer_end = trained_bytes.rfind(last_word) + len(last_word)
    ids: list[int] = trained_ids[token_ends > answer_end].tolist()
    return ids


def warn_unless_it_stops(tokenizer: Tokenizer, end: TurnEnd | None) -> None:
    """Warn if the trained model would not stop generating at the end of its turn.

    `end` has the `ids` that the template ends a turn with, and the `stop_id` among them, if any.
    Nothing is said if `end` is None or has no ids, or if `stop_id` is one of the tokenizer's stop
    tokens.
    """
    if end is None or not end.ids or end.stop_id in tokenizer.stop_ids:
        return
    if end.stop_id is None:
        text = tokenizer.decode(end.ids).strip()
        eos = tokenizer.role_token("eos") or "a special token"
        warn(
            f"No stop token is trained: the template ends a turn with {text!r}, which "
            f"{tokenizer.name} encodes as {len(end.ids)} tokens of plain text instead of one "
            f"token. Use a --template that ends a turn with {eos}; or declare the marker in the "
            "tokenizer's added_tokens_decoder, and give the model an embedding for it with "
            "`model resize`."
        )
    else:
        token = tokenizer.id_to_token(end.stop_id)
        warn(
            f"Turns end in {token}, which is no stop token of {tokenizer.name} and so will not "
            "stop generation. Serve the model with the dataset's tokenizer folder, which has it "
            f"as one, or add {end.stop_id} to eos_token_id in the model's {GENERATION_FILE}."
        )


def warn_unless_rendered_alike(
    tokenizer: Tokenizer, options: SampleOptions, served: str | None
) -> None:
    """Warn if transformers renders the probe chat differently from tokenmill.

    `served` is transformers' rendering of `PROBE_CHAT` with the tokenizer's own template, or None
    if that is not known. Nothing is compared if `options` has another template, or if the template
    prints the date.
    """
    source = options.template.get("default", "")
    is_tokenizers_own = source == tokenizer.chat_templates.get("default")
    if served is None or not is_tokenizers_own or "strftime_now" in source:
        return
    try:
        rendered = ChatTemplate(source, tokenizer_variables(tokenizer)).render(PROBE_CHAT)
    except RecordError:
        return
    # A template that needs typed parts shows no content when transformers gives it strings.
    shows_all_messages = all(message["content"] in served for message in PROBE_CHAT)
    if rendered != served and shows_all_messages:
        start = common_prefix_length(rendered, served)
        shown = slice(start, start + _DIFFERING_CHARACTERS_SHOWN)
        warn(
            f"AutoTokenizer renders a chat differently: {served[shown]!r} where tokenmill has "
            f"{rendered[shown]!r}. Name the template's special tokens in {CONFIG_FILE}."
        )


def trained_tokenizer(
    tokenizer: Tokenizer, options: SampleOptions, end: TurnEnd | None
) -> Tokenizer:
    """Return the tokenizer to store with a dataset, and to serve the trained model with.

    It has the chat templates that were used, and stops at the tokens that ended turns and
    completions. One of those may become its EOS. `tokenizer` itself is not changed. `end` is the
    result of `turn_end`, or None if the dataset has no chats.
    """
    # transformers does not set this variable, so a template that uses it must define it.
    prefix = json.dumps(tokenizer.decode(tokenizer.prefix_ids), ensure_ascii=False)
    definition = f"{{%- set {PREFIX_VARIABLE} = {prefix} %}}"
    templates = {
        name: definition + source if PREFIX_VARIABLE in source else source
        for name, source in options.template.items()
    }

    stop_id = None if end is None else end.stop_id
    turn_stop = None if stop_id is None else tokenizer.id_to_token(stop_id)
    # The first stop becomes the EOS. That is the end of a turn, unless generation stops there
    # already, or a template writes the EOS and so must get the one that it was given here.
    writes_eos = any("eos_token" in source for source in templates.values())
    if writes_eos or stop_id in tokenizer.stop_ids:
        stop_tokens = [options.eos, turn_stop]
    else:
        stop_tokens = [turn_stop, options.eos]
    stops = {token: tokenizer.token_to_id(token) or 0 for token in stop_tokens if token}
    return with_training_config(tokenizer, templates, stops)
