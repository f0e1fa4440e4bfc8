"""What a line of x86 assembly looks like, as objdump prints it in AT&T syntax."""

import re

_PREFIX = r"(?:(?:rep[a-z]{0,2}|lock|notrack|bnd|data16|addr32|[c-gs]s) ){0,3}"
_REGISTER = r"%(?:[re][a-z0-9]{1,3}|[xyz]?mm[0-9]|[a-d][lhx]|[sd]i|[sb]p|st|[c-gs]s|k[0-7])"
_FIRST_OPERAND = rf"\*?(?:{_REGISTER}|\$-?0x|(?:-?0x[0-9a-f]+)?(?:\(,?%|,%))"
_OPERANDS = rf"{_FIRST_OPERAND}[-%$*(),:{{}}a-z0-9]*"
_TARGET = r"[0-9a-f]+ <[A-Za-z_.*][^\s<>]*>"
# Alone on a line, a mnemonic looks like any other word, so these are listed.
_BARE = (
    "<func0>:|endbr64|endbr32|ret[ql]?|leave[ql]?|nop|hlt|ud2|int3|syscall|vzeroupper"
    "|cltq|cltd|cqto|cwtl|cwtd|cbtw|fld1|fldz|fchs|fxam|fsqrt|frndint"
)

LINE_PATTERN = rf"(?:{_PREFIX}(?:[a-z][a-z0-9]{{1,15}} +(?:{_OPERANDS}|{_TARGET})|{_BARE}) *)"

# A SentencePiece model has no gate, so each new token has to hold something that prose and C
# do not: a register, the padding before an operand, or a word that only objdump prints.
TELLTALE = re.compile(
    r"%(?:r[a-ds0-9i]|e[a-ds]|[xyz]m|[a-d][lh]\b(?<!%dl)|fs:)"
    r"|r[bs]p|r[bcd]x|e[a-d]x|[xyz]mm"
    r"|  [%$]|[a-z]  +-?0x|\$0x|x[0-9a-f]+\(%|[0-9]\(%|[0-9)],%|\(,%"
    r"|<func|func0|\+0x|@plt|[0-9a-f]>\n"
    r"|endbr|cltq|cqto|jmp|jn[esp]|j[lgba]e|cmov|nop[lw]|pxor|mov[lqbwsz]|cmp[lqbw]|cvt"
)
