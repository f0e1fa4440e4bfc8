"""The ways in which code models lay out a repository's name, and its files' paths and texts."""

from typing import NamedTuple

from tokenmill.text.code.fim import FimCuts, FimTransform, Layout
from tokenmill.text.code.parts import Ids, TextPart, as_ids
from tokenmill.tokenizer import Tokenizer


class RepositoryStyle(NamedTuple):
    """One layout of a repository. A file is its marker, its path, a line end and its text.

    Attributes:
        name_token: The token before the repository's name, or None if the name is not written.
        file_token: The token that marks a file, or None if that is the text `#` and a space.
        separator: The text that comes before each file's marker.
        path_is_in_prefix: Whether a FIM sample's path follows its first marker, or precedes it.
    """

    name_token: str | None
    file_token: str | None
    separator: str
    path_is_in_prefix: bool = False

    @property
    def file_separator(self) -> str:
        """The text from the end of one file to the end of the next file's marker."""
        return self.separator + (self.file_token or _PLAIN_FILE_MARKER)


# As in the reports on Qwen2.5-Coder and StarCoder2, and in DeepSeek-Coder's README.
_QWEN = RepositoryStyle("<|repo_name|>", "<|file_sep|>", separator="\n")
_STARCODER = RepositoryStyle("<repo_name>", "<file_sep>", separator="", path_is_in_prefix=True)
_PLAIN = RepositoryStyle(None, None, separator="\n")
_PLAIN_FILE_MARKER = "#"
# Text that follows a file is assumed to change the tokens of at most this much of its end.
_TAIL_CHARACTERS = 128


def repository_style(tokenizer: Tokenizer) -> RepositoryStyle:
    """Return the way to write a repository's name and its files' paths for this tokenizer.

    That is Qwen2.5-Coder's or StarCoder2's if it has their marker tokens. Otherwise the name is
    left out, and each path follows `#` and a space.
    """
    for style in (_QWEN, _STARCODER):
        tokens = [style.name_token or "", style.file_token or ""]
        if None not in map(tokenizer.token_to_id, tokens):
            return style
    return _PLAIN


class SegmentLayout(NamedTuple):
    """A file's segment before it is encoded. `tokenmill.build.joining.segments` explains the runs.

    Attributes:
        header: What comes before the first file of a document.
        body: The path and the text.
        joint: What follows if there is another file. It ends with that file's marker.
        ending: What follows the last file.
        tail: If the joint's text could merge with the end of the body's, then that end alone, and
            with the joint's text after it. Otherwise it is empty.
    """

    header: Layout
    body: Layout
    joint: Layout
    ending: Layout
    tail: Layout


class RepositoryFormat:
    """Lays out the segments of files for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, eos: Ids, fim: FimTransform | None) -> None:
        """Choose the layout of repositories by the marker tokens that `tokenizer` has.

        `eos` is an array with the one id that ends a document. `fim` rearranges files for
        fill-in-the-middle, and is None without `--fim`.
        """
        self._style = style = repository_style(tokenizer)
        self._bos = as_ids(tokenizer.prefix_ids)
        self._eos = eos
        self._fim = fim
        tokens = [token for token in (style.name_token, style.file_token) if token]
        marker_ids = as_ids([tokenizer.token_to_id(token) or 0 for token in tokens])
        self._name_marker = marker_ids[:1]
        self._file_marker = marker_ids[1:]
        self._joint_text = style.separator + ("" if style.file_token else _PLAIN_FILE_MARKER)

    def header(self, name: str) -> Layout:
        """Return what comes before the first file's path, in the repository with this `name`."""
        if not self._style.name_token:
            return [self._bos, TextPart(_PLAIN_FILE_MARKER)]
        name_part = TextPart(name + self._style.separator, continues=True)
        return [self._bos, self._name_marker, name_part, self._file_marker]

    def path_line(self, path: str) -> str:
        """Return the text between a file's marker and its content."""
        return f"{path}\n" if self._style.file_token else f" {path}\n"

    def segment(
        self,
        header: Layout,
        path: str,
        text: str,
        cuts: FimCuts | None,
        *,
        path_apart: bool = False,
    ) -> SegmentLayout:
        """Return the ids and texts that a file, or a piece of one, may add to a joined document.

        Nothing is encoded yet. The result's `body` has the path and the text. Its `header` is used
        before a document's first file, its `joint` if another file follows, and its `ending` if
        none does.

        Args:
            header: What the method `header` returned for the file's repository.
            cuts: How to rearrange `text` for fill-in-the-middle, or None to leave it in order. It
                is ignored without `--fim`.
            path_apart: Unless the text is rearranged, keep the path and the text as two parts of
                the body. A later section of a huge file can then be joined without its path.
        """
        path_line = self.path_line(path)
        joint_part = TextPart(self._joint_text, continues=True)
        if not (cuts and self._fim):
            texts = [path_line, text] if path_apart else [path_line + text]
            body: Layout = [TextPart(each, continues=True) for each in texts]
            end = texts[-1][-_TAIL_CHARACTERS:]
            tail: Layout = [TextPart(end, True), TextPart(end + self._joint_text, True)]
            return SegmentLayout(header, body, [joint_part, self._file_marker], [self._eos], tail)

        if self._style.path_is_in_prefix:
            shifted = cuts._replace(
                start=len(path_line) + cuts.start, end=len(path_line) + cuts.end
            )
            rearranged = self._fim.layout(path_line + text, shifted, continues=True)
        else:
            rearranged = [TextPart(path_line, continues=True), *self._fim.layout(text, cuts)]
        # A token must follow the middle at once, or the model would never learn where it ends.
        joint: Layout = [self._file_marker]
        if not self._style.file_token:
            joint = [joint_part] if len(self._fim.end_ids) else [self._eos, joint_part]
        return SegmentLayout(header, rearranged, joint, [self._eos], tail=[])


def segment_runs(
    header: list[Ids], body: list[Ids], joint: list[Ids], ending: list[Ids], tail: list[Ids]
) -> list[list[Ids]]:
    """Return a file's final `[header, body, joint, ending]`, each as a list of id arrays.

    The arguments are the encoded fields of its `SegmentLayout`. The joint is used if another file
    follows, and the ending if none does. `tail` is empty, or has the ids of the body's end alone
    and with the joint's text after it. Where those differ, the body loses its last tokens, and the
    joint and the ending each start with their own version.
    """
    if tail:
        alone, followed = (ids.tolist() for ids in tail)
        shared = 0
        while shared < min(len(alone), len(followed)) and alone[shared] == followed[shared]:
            shared += 1
        body_ids = body[-1]
        kept = len(body_ids) - (len(alone) - shared)
        # This fails only if the tail starts within a very long run of white space.
        if shared and body_ids[kept - 1 :].tolist() == alone[shared - 1 :]:
            body = [*body[:-1], body_ids[:kept]]
            joint = [tail[1][shared:], *joint[1:]]
            ending = [body_ids[kept:], *ending]
    return [header, body, joint, ending]
