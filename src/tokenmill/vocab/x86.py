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

# A SentencePiece model has no gate, so each new token has to hold something that prose and code
# do not. Tokens grow a pair at a time, so the shorter these are, the more can be learnt.
TELLTALE = re.compile(
    r"""
    # registers
    %(?:r[a-ds0-9i]|e[a-ds]|[xyz]m|fs:) | r[bs]p | r[bcd]x | e[a-d]x | [xyz]mm
    | \A[re][sd]i\n
    # operands
    | ,% | \(%[re] | [0-9a-f]\(% | \$0x | [a-z],-0 | [ ]{2}[%$]
    # jump and call targets
    | <func | func0 | \+0x | @pl | plt> | [0-9a-f]>\n
    # a mnemonic with its padding
    | \A(?:mov|lea|add|sub|cmp|test|xor|and|or|call|push|pop|neg|not|xchg)[ ]{2}
    | \A(?:s[ah][lr]|i?mul|i?div|set[a-z]{1,2}|j[a-z]{1,2})[ ]{2}
    # mnemonics that are no words
    | \Aret\n | \Aclt | endbr | cqto | jmp | jn[esp] | j[lgba]e | cmov | nop[lw] | pxor | cvt
    | mov[lqbwsz] | cmp[lqbw]
    """,
    re.VERBOSE,
)
