"""Random scalar programs that are valid both as kernels and as plain Python.

Integers are reduced whenever they are assigned, so that none outgrows 64 bits.
"""

import random

INTEGERS, FLOATS = ("a", "b", "c"), ("x", "y")
LOG_SIZE = 64
PRELUDE = f"""
@tz.function
def note(log, value):
    log[1 + log[0] % {LOG_SIZE - 1}] = value
    log[0] += 1
    return value
"""


class ProgramWriter:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.helpers = []
        self.loop_count = 0

    def pick(self, *options):
        return self.random.choice(options)

    def fill(self, depth, *templates):
        """One of the templates, with an integer for each I, a float for each F and a condition for each C."""
        makers = {"I": self.integer, "F": self.float, "C": self.condition}
        return "".join(makers[each](depth - 1) if each in makers else each for each in self.pick(*templates))

    def integer(self, depth):
        if depth <= 0 or self.random.random() < 0.15:
            return self.pick(*INTEGERS, *INTEGERS, f"({self.random.randint(-9, 9)})")
        return self.fill(
            depth,
            *("(I + I)", "(I - I)", "(I * I % 1009)", "(-I)", "(~(I + 0))", "(+I)", "(I ** 2 % -97)"),
            *("(I // (I | 1))", "(I % (I or 7))", "(I // 4)", "(I % 8)", "(I // -3)", "(I // 5)"),
            *("(I // data[1])", "divmod(I, I or -2)[0]", "sum(divmod(I, -4))"),
            *("(I & I)", "(I | I)", "(I ^ I)", "(I << I % 5)", "(I >> I % 80)", "(I >> data[2] + 15)"),
            *("(I and I)", "(I or I)", "(I and I or I)", "(I if C else I)", "(not C)", "(I < I)"),
            *("min(I, I)", "max(I, I, I)", "abs(I)", "int(F % 1e3)", "round(F % -50.0)", "bool(F)"),
            *("note(log, I)", "note(log, I)", "data[I % 8]", "data[-2]", "data[abs(c) % 9]"),
            *("sum([k * I for k in (1, -2)])", "max(k ^ I for k in range(2))"),
        )

    def float(self, depth):
        if depth <= 0 or self.random.random() < 0.15:
            return self.pick(*FLOATS, *FLOATS, f"({self.random.randint(-12, 12) / 4})")
        return self.fill(
            depth,
            *("(F + F)", "(F - I)", "(I * F)", "(F / (F or 0.3))", "(I / (I or 3))", "(F / data[3])", "(-F)"),
            *("(F // (F or 1.5))", "(F % (F or -0.7))", "(I // 2.5)", "divmod(F, -2)[1]", "float(I)"),
            *("abs(F)", "min(F, F)", "max(F, F)", "(F if C else F)", "(F and F)", "(F or F)"),
        )

    def condition(self, depth):
        return self.fill(
            max(depth, 1),
            *("(I < I)", "(I >= I)", "(I == I)", "(I != I)", "(F <= F)", "(F > I)", "I", "F", "(I % 2)"),
            *("(I < I <= I)", "(I != I > F >= I)", "(I in (1, I, -2))", "((I, I) != (I, 0))"),
            *("(I > 0 and C)", "(C or F < 0)", "(not C)", "any([I > 2, F < 0])", "all([I, I])"),
        )

    def block(self, depth, in_loop):
        lines = [line for _ in range(self.random.randint(1, 3)) for line in self.statement(depth, in_loop)]
        return [f"    {line}" for line in lines]

    def jump(self, in_loop):
        ends = [self.fill(2, "return (I % 99, F)"), "return b, y", self.pick("raise ValueError", "assert C")]
        return (
            self.fill(2, *ends[2:])
            if self.random.random() < 0.1
            else self.pick(*ends[:2], *(("break", "continue") * 3 if in_loop else ()))
        )

    def statement(self, depth, in_loop):
        kind = self.pick("simple", "simple", "jump", *(("if", "for", "while", "unrolled") if depth else ()))
        if kind == "simple":
            return [self.simple_statement()]
        if kind == "jump":
            return [self.fill(2, "if C:"), f"    {self.jump(in_loop)}"]
        if kind == "if":
            lines = []
            for head in ("if C:", *self.pick((), ("else:",), ("elif C:",), ("elif C:", "else:"))):
                lines += [self.fill(3, head), *self.block(depth - 1, in_loop)]
                lines += [f"    {self.jump(in_loop)}"] * (self.random.random() < 0.2)
            return lines
        lines = [*self.loop_head(kind), *self.block(depth - 1, True)]
        lines += [f"    {self.jump(True)}"] * (self.random.random() < 0.1)
        return lines + (["else:", *self.block(depth - 1, in_loop)] if self.random.random() < 0.4 else [])

    def loop_head(self, kind):
        name = self.pick(*INTEGERS)
        if kind == "unrolled":
            return [f"for {name} in {self.pick('UNROLLED(2)', 'UNROLLED(3, 0, -2)', '()', '(b, 4)')}:"]
        if kind == "for":
            bounds = (
                "I % 5",
                "3",
                "I % 4, 5",
                "I % 9, -2, -3",
                "I % 7 - 3, I % 7 - 3, data[4] % 5 - 2",
                "4, 0, -1",
            )
            return [f"for {name} in range({self.fill(2, *bounds)}):"]
        self.loop_count += 1
        fuel = f"fuel{self.loop_count}"
        if self.random.random() < 0.5:
            return [f"{fuel} = 4", self.fill(2, f"while {fuel} and C:"), f"    {fuel} -= 1"]
        return [f"{fuel} = 0", "while True:", f"    {fuel} += 1", f"    if {fuel} > 3:", "        break"]

    def simple_statement(self):
        first, second = self.random.sample(INTEGERS, 2)
        real = self.pick(*FLOATS)
        calls = [f"{first}, {real} = {name}(data, log, I % 50, b, a, F, x)" for name in self.helpers]
        return self.fill(
            3,
            *(f"{first} = I % 201 - 100", f"{first} = {second} = I % -37", f"{first} ^= I % 64"),
            *(f"{real} = F % 64.0", f"{real} -= I / 8", f"{first} = {self.random.randint(-3, 3)}"),
            *(f"{first}, {second} = {second}, {first}", "a, b, c, x, y = b, c, a, y, x"),
            *(f"({first}, {real}), *_ = (I % 11, F), 1, 2", f"{first}, data[{first} % 8] = I % 13, I % 17"),
            *("data[I % 8] = I % 999", "data[note(log, I) % 8] ^= I % 99", "C and note(log, I)"),
            *calls,
        )

    def function(self, name, depth):
        body = [line for _ in range(2) for line in self.block(depth, False)]
        head = f"@tz.function\ndef {name}(data, log, a, b, c, x, y):"
        return "\n".join([head, *body, "    return a + 3 * b - 7 * c, x - y / 2\n"])

    def module(self, count):
        """Source that defines `run(which, ...)`, a kernel that calls one of `count` programs."""
        parts = [PRELUDE, self.function("helper", 1)]
        self.helpers.append("helper")
        parts += [self.function(f"case{number}", 3) for number in range(count)]
        parts.append("@tz.kernel\ndef run(which, data, log, out, a, b, c, x, y):")
        for number in range(count):
            parts.append(f"    if which == {number}:")
            parts.append(f"        out[0], out[1] = case{number}(data, log, a, b, c, x, y)")
        return "\n".join(parts).replace("UNROLLED", "tz.unrolled") + "\n"
