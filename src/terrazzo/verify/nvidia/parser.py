"""Parses PTX, as LLVM, Triton and nvcc write it. Text that is not PTX raises `ValueError`, with its line."""

import math
import os
import re
import struct

from terrazzo.verify.nvidia.chips import Target
from terrazzo.verify.nvidia.syntax import (
    BITS,
    Float,
    Function,
    Group,
    Instruction,
    Label,
    Malformed,
    Module,
    Name,
    Operand,
    Register,
    Scope,
    Variable,
    malformed_at,
)

MAX_TEXT_BYTES, MAX_NESTING, MAX_INITIALIZED = 64 << 20, 64, 1 << 22

_NAME = r"[A-Za-z_$%][\w$]*"
_COMMENT = re.compile(r'"[^"\n]*"|(//[^\n]*|/\*.*?(?:\*/|\Z))', re.DOTALL)
_STATEMENT = re.compile(
    rf"""(?P<brace>[{{}}])
    | (?P<label>{_NAME})\s*:(?!:)
    | (?P<ignored>\.(?:loc|file|version)\b[^\n]* | \.section\b[^{{}}]*\{{[^{{}}]*\}} | \.pragma\b[^;]*;|;)
    | (?P<header>\.(?:target|address_size)\b[^\n]*)
    | (?P<function>(?:\.(?:visible|weak|extern)\s+)?\.(?:entry|func)\b[^{{;]*)
    | (?P<other>[^;]*);""",
    re.VERBOSE,
)
_SPACE = re.compile(r"\s*")
_INSTRUCTION = re.compile(rf"(?:@\s*(!?)\s*({_NAME})\s+)?([a-z][\w.:]*)(.*)", re.DOTALL)
_FUNCTION = re.compile(
    rf"(?:\.\w+\s+)??\.(entry|func)\s*(?:\(([^()]*)\)\s*)?({_NAME})\s*(?:\(([^()]*)\))?([^()]*)", re.DOTALL
)
_ATTRIBUTE = re.compile(r"\s*\.(?:align\s+(\w+)|attribute\s*\([^()]*\)|([\w:]+))")
_DECLARATOR = re.compile(rf"\s*({_NAME})\s*(?:<\s*(\d{{1,9}})\s*>\s*|((?:\[[\w ]*\]\s*){{0,8}}))")
_TOKEN = re.compile(rf"{_NAME}(?:\.\w+)?|\d+\.\d*(?:[eE][-+]?\d+)?|\w+|\S")
_INTEGER = re.compile(r"(0[xX][\da-fA-F]{1,16}|0[bB][01]{1,64}|(0[0-7]{1,22})|0|[1-9]\d{0,19})U?")
_HEX_FLOAT = re.compile(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}")
_CLOSERS = {"{": "}", "(": ")", "[": "]"}
_SPACES = ("reg", "param", "local", "shared", "const", "global")
_QUALIFIERS = ("visible", "weak", "extern", "common", "ptr")


def read_text(path: str | os.PathLike[str] | bytes) -> str:
    if isinstance(path, bytes):
        data = path
    elif isinstance(path, str) and "\n" in path:
        raise ValueError("path holds the text of a file; pass it as bytes, with text.encode()")
    elif isinstance(path, str | os.PathLike):
        with open(path, "rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    else:
        raise TypeError(f"path is a {type(path).__name__}; it should be a path or bytes")
    if len(data) > MAX_TEXT_BYTES:
        raise ValueError(f"the PTX is longer than the limit of {MAX_TEXT_BYTES} bytes")
    if b"\0" in (data := data.rstrip(b"\0")):
        raise ValueError("the file is binary, as a cubin is; the emulator takes PTX, from nvcc -ptx")
    return data.decode("ascii", "replace")


def _integer(token: str) -> int:
    if not (match := _INTEGER.fullmatch(token)):
        raise Malformed(f"{token or 'the end'} stands where a number or a name should")
    return int(match[1], 8 if match[2] else 0)


class _OperandParser:
    def __init__(self, text: str) -> None:
        self.tokens = ["", *reversed(_TOKEN.findall(text))]

    def skip(self, token: str) -> bool:
        if found := self.tokens[-1] == token:
            self.tokens.pop()
        return found

    def items(self, closer: str = "", depth: int = 0) -> tuple[Operand, ...]:
        if depth > MAX_NESTING:
            raise Malformed(f"brackets nest deeper than the limit of {MAX_NESTING}")
        items: list[Operand] = []
        while not self.skip(closer):
            if items and not self.skip(","):
                raise Malformed(
                    f"{self.tokens[-1] or 'the end'} stands where a comma or {closer or ';'} should"
                )
            item = self.term(depth)
            while self.tokens[-1] in ("+", "-"):
                self.skip("+")
                item = _sum(item, self.term(depth))
            items.append(Group("|", (item, self.term(depth))) if self.skip("|") else item)
        return tuple(items)

    def term(self, depth: int) -> Operand:
        negated, minus = self.skip("!"), self.skip("-")
        token = self.tokens.pop()
        if token == "generic" and self.skip("("):  # In an initialiser. Global addresses are generic already.
            return self.items(")", depth + 1)[0] if self.tokens[-1] != ")" else _integer(")")
        if token in _CLOSERS and not (negated or minus):
            return Group(token, self.items(_CLOSERS[token], depth + 1))
        if token and (token[0].isalpha() or token[0] in "_$%") and not minus:
            return Name(token, negated)
        if _HEX_FLOAT.fullmatch(token):
            width = 4 * len(token[2:])
            return Float(int(token[2:], 16) ^ minus << width - 1, width)
        if token[:1].isdigit() and "." in token:
            return Float(struct.unpack("<Q", struct.pack("<d", float("-" * minus + token)))[0], 64)
        number = -_integer(token) if minus else _integer(token)
        return int(not number) if negated else number


def _sum(first: Operand, second: Operand) -> Operand:
    if isinstance(first, int) and isinstance(second, int):
        return first + second
    if isinstance(first, Name) and isinstance(second, int):
        return first._replace(offset=first.offset + second)
    raise Malformed("only a whole number can be added to an operand")


def _flatten(items: tuple[Operand, ...], sizes: list[int], values: list[Operand]) -> None:
    """Appends an initialiser's values, with each inner list filled up with zeros."""
    for item in items:
        if not isinstance(item, Group):
            values.append(item)
        elif (end := len(values) + math.prod(sizes)) > MAX_INITIALIZED:
            raise Malformed(f"the initialiser stands for more values than the limit of {MAX_INITIALIZED}")
        else:
            _flatten(item.items, sizes[1:], values)
            values += [0] * (end - len(values))


def _declare(text: str, scope: Scope) -> list[Register | Variable]:
    """Adds the registers or variables of one declaration to `scope`."""
    at, words, alignment = 0, [], 0
    while match := _ATTRIBUTE.match(text, at):
        at = match.end()
        if match[1] and "ptr" not in words:  # After .ptr, it is the pointee's.
            alignment = _integer(match[1])
        elif match[2]:
            words.append(match[2])
    space = next((word for word in words if word in _SPACES), None)
    type = next((word for word in words if word in BITS), None)
    width = next((int(word[1]) for word in words if word in ("v2", "v4") and space != "reg"), 1)
    if unknown := [word for word in words if word not in (*_SPACES, *_QUALIFIERS, type, f"v{width}")]:
        raise Malformed(f"the emulator does not know .{unknown[0]} here")
    if space is None or type is None or alignment & alignment - 1:
        raise Malformed("a declaration needs a state space, a type, and an alignment that is a power of two")
    declarators, _, values = text[at:].partition("=")
    declared: list[Register | Variable] = []
    for declarator in declarators.split(","):
        if not (match := _DECLARATOR.fullmatch(declarator)) or match[1] in scope.names:
            raise Malformed("the name is malformed, or is declared twice")
        if match[2] and space == "reg":
            scope.ranges[match[1]] = type, int(match[2])
            continue
        sizes = [_integer(size or "0") for size in re.findall(r"\[\s*(\w*)", match[3] or "")]
        initial: list[Operand] = []
        _flatten(_OperandParser(values).items(), [0, *sizes[1:], width], initial)
        count, itemsize = math.prod(sizes) * width or len(initial), BITS[type] // 8
        if len(initial) > count or (initial and space not in ("const", "global")):
            raise Malformed("the initialiser does not fit the variable")
        layout = count * itemsize, alignment or itemsize * width or 1, tuple(initial), "extern" in words
        declared.append(
            Register(match[1], type) if space == "reg" else Variable(match[1], space, type, *layout)
        )
        scope.names[match[1]] = declared[-1]
    return declared


class _Parser:
    def __init__(self) -> None:
        self.scopes = [Scope(None)]
        self.target: Target | None = None
        self.is_wide = False
        self.function: Function | None = None
        self.parameters = Scope(None)
        self.line = 1

    def header(self, text: str) -> None:
        if text.startswith(".address_size"):
            self.is_wide = text.split()[1:] == ["64"]
        elif match := re.fullmatch(r"\.target\s+sm_(\d{2,3})([af]?)(\s*,\s*(debug|texmode_\w+))*\s*", text):
            self.target = Target(int(match[1]), match[2])
        else:
            raise Malformed("the target should be one such as sm_90a")

    def begin_function(self, text: str) -> None:
        if len(self.scopes) > 1 or not (match := _FUNCTION.fullmatch(text)):
            raise Malformed("the function's header is malformed, or is inside another function")
        self.parameters, names = Scope(self.scopes[0]), self.scopes[0].names
        results, parameters = (
            [each for part in listed.split(",") if part.strip() for each in _declare(part, self.parameters)]
            for listed in (match[2] or "", match[4] or "")
        )
        directives = {
            name: tuple(map(_integer, re.findall(r"\w+", numbers)))
            for name, numbers in re.findall(r"\.(\w+)([^.]*)", match[5])
        }
        if match[1] == "entry" and not all(isinstance(each, Variable) for each in parameters):
            raise Malformed("a kernel's parameters should be in .param")
        self.function = Function(match[3], match[1] == "entry", results, parameters, directives)
        earlier = names.get(match[3])
        if not isinstance(earlier, Function) or not earlier.body:
            names[match[3]] = self.function

    def brace(self, text: str) -> None:
        if self.function is None or (text == "}" and len(self.scopes) == 1):
            raise Malformed("this brace belongs to no function")
        if len(self.scopes) > MAX_NESTING:
            raise Malformed(f"braces nest deeper than the limit of {MAX_NESTING}")
        if text == "{":
            if self.scopes[0].names[self.function.name] is not self.function:
                raise Malformed(f"{self.function.name} is defined twice")
            self.scopes.append(Scope(self.scopes[-1] if len(self.scopes) > 1 else self.parameters))
            return
        scope = self.scopes.pop()
        if len(self.scopes) == 1:
            self.function.body.append(Instruction(self.line, "}", None, "ret", (), scope))
            self.function = None

    def body(self) -> list[Instruction]:
        if self.function is None or len(self.scopes) == 1:
            raise Malformed("this is no PTX directive, and it is outside every function")
        return self.function.body

    def label(self, name: str) -> None:
        label = Label(len(self.body()))
        if self.scopes[-1].names.setdefault(name, label) is not label:
            raise Malformed(f"{name} is declared twice")

    def other(self, text: str) -> None:
        if text.startswith(".branchtargets"):  # `brx` finds the list as the instruction at its label.
            text = f"branchtargets{text.removeprefix('.branchtargets')}"
        if text.startswith((".callprototype", ".calltargets")):
            return  # Indirect calls are refused where they are made.
        if text.startswith("."):
            _declare(text, self.scopes[-1])
            return
        body = self.body()
        if not (match := _INSTRUCTION.fullmatch(text)):
            raise Malformed("this is no instruction")
        guard = Name(match[2], bool(match[1])) if match[2] else None
        operands = _OperandParser(match[4]).items()
        body.append(Instruction(self.line, text, guard, match[3], operands, self.scopes[-1]))
        if match[3] in ("call", "call.uni"):
            body.append(body[-1]._replace(opcode="call.results"))


def parse(text: str) -> Module:
    text = _COMMENT.sub(lambda match: " " + "\n" * match[1].count("\n") if match[1] else '""', text)
    parser, at, counted = _Parser(), 0, 0
    actions = {"brace": parser.brace, "label": parser.label, "header": parser.header, "other": parser.other}
    actions |= {"function": parser.begin_function, "ignored": lambda _: None}
    while (space := _SPACE.match(text, at)) and (at := space.end()) < len(text):
        parser.line, counted = parser.line + text.count("\n", counted, at), at
        match = _STATEMENT.match(text, at)
        try:
            if match is None or match.lastgroup is None:
                raise Malformed("the statement has no end")
            actions[match.lastgroup](match[match.lastgroup])
        except Malformed as error:
            raise malformed_at(parser.line, error, text[at : at + 400].partition("\n")[0]) from None
        at = match.end()
    if len(parser.scopes) > 1:
        raise malformed_at(parser.line, "the file ends inside a function", text[counted:])
    if parser.target is None or not parser.is_wide:
        raise ValueError("the PTX needs a .target, and .address_size 64")
    return Module(parser.target, parser.scopes[0])
