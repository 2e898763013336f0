"""A calculator that the model may call, and a reward for the right final number."""

import ast
import operator
import re

from rlft.rewards import ORM, orms
from rlft.turns import tools

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


# The model is shown this signature and docstring. If the function raises, the model reads the error.
def calculator(expression: str) -> float:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers joined by + - * / and brackets, such as (3 + 4) * 5.
    """
    return value_of(ast.parse(expression.strip(), mode="eval").body)


def value_of(node: ast.expr) -> float:
    """The model wrote this text, so it is walked as a tree and never run as code."""
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -value_of(operand)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](value_of(left), value_of(right))
    raise ValueError("only numbers, + - * / and brackets are allowed")


class FinalNumber(ORM):
    """1 if the last number in the last reply is the answer."""

    def __call__(self, completions: list[str], answer: list[str], **kwargs: object) -> list[float]:
        numbers = (re.findall(r"\d+", reply.replace(",", ""))[-1:] for reply in completions)
        return [float(last == [str(wanted)]) for last, wanted in zip(numbers, answer, strict=True)]


tools["calculator"] = calculator
orms["final_number"] = FinalNumber
