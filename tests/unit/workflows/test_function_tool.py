"""Tests of `FunctionTool`: its declaration, the callables that it accepts, and `requires_approval`."""

import json
from functools import Placeholder, partial, partialmethod, wraps
from typing import Annotated

import pytest

from sse_chat import ConfigError, FunctionTool, ToolError
from sse_chat.testing import Reply, Tool


def transfer_money(account: str, amount: int, currency: str = "EUR"):
    """Transfer money.

    Args:
        amount: In cents.
    """
    return account, amount, currency


class Bank:
    """A bank."""

    def __call__(self, account: str, amount: int):
        """Transfer money."""
        return transfer_money(account, amount)

    def transfer_money(self, account: Unimported, amount: int, currency: Unimported | None) -> Unimported:  # noqa: F821
        return transfer_money(account, amount, currency)

    transfer_from_a = partialmethod(transfer_money, "a", Placeholder, "EUR")


class AsyncCallable:
    async def __call__(self, amount: int): ...


def transfer_by_position(account, amount: int, currency, /):
    return transfer_money(account, amount, currency)


def add_decorator(function):
    @wraps(function)
    def call_function(*arguments, **keywords):
        return function(*arguments, **keywords)

    return call_function


def bind_transfer(requires_approval):
    tool = FunctionTool(transfer_money, requires_approval=requires_approval)
    return tool.bind_arguments('{"account": "a", "amount": "5"}')


def test_function_tool_with_name_and_description_overrides_only_those():
    tool = FunctionTool(transfer_money, "pay", "Pay.")
    declaration = tool.schema["function"]
    assert tool.name == declaration["name"] == "pay"
    assert declaration["description"] == "Pay."
    assert declaration["parameters"]["properties"]["amount"]["description"] == "In cents."
    assert FunctionTool(transfer_money, "pay").schema["function"]["description"] == "Transfer money."


def test_function_tool_with_mutated_schema_does_not_affect_other_tools():
    FunctionTool(transfer_money).schema["function"]["parameters"]["properties"].clear()
    assert len(FunctionTool(transfer_money).schema["function"]["parameters"]["properties"]) == 3


def test_function_tool_with_unhashable_annotation_builds_schema():
    def get_price(item: Annotated[str, {"unit": "kg"}]): ...

    assert FunctionTool(get_price).schema["function"]["parameters"]["required"] == ["item"]


@pytest.mark.parametrize("function", [lambda amount: amount, Bank()], ids=["lambda", "object"])
def test_function_tool_with_unnamed_callable_requires_name(function):
    with pytest.raises(ConfigError, match="name="):
        FunctionTool(function)
    assert FunctionTool(function, name="pay").name == "pay"


@pytest.mark.parametrize(
    "function",
    [
        partial(transfer_money, "a", Placeholder, "EUR"),
        partial(partial(transfer_money, Placeholder, Placeholder, "EUR"), "a"),
        partial(add_decorator(partial(transfer_money, Placeholder, Placeholder, "EUR")), "a"),
        partial(Bank().transfer_money, "a", Placeholder, "EUR"),
        partial(Bank.transfer_money, Bank(), "a", currency="EUR"),
        Bank().transfer_from_a,
        partial(Bank(), "a"),
        partial(transfer_by_position, "a", Placeholder, "EUR"),
    ],
    ids=["placeholder", "nested", "decorated", "method", "unbound_method", "partialmethod", "object", "positional"],
)
def test_function_tool_with_bound_arguments_exposes_only_unbound_parameters(function):
    tool = FunctionTool(function, name="pay")
    assert list(tool.schema["function"]["parameters"]["properties"]) == ["amount"]
    assert tool.bind_arguments('{"amount": 5}').execute() == ("a", 5, "EUR")
    with pytest.raises(ToolError, match="account"):
        tool.bind_arguments('{"amount": 5, "account": "b"}')


@pytest.mark.parametrize(
    "function",
    [
        AsyncCallable(),
        partial(transfer_money, 1, 2, 3, 4),
        partial(transfer_money, Placeholder, 1, account="a"),
        Bank().transfer_money,
        "transfer_money",
    ],
    ids=["async_object", "too_many_arguments", "placeholder_and_keyword", "undefined_annotation", "not_callable"],
)
def test_function_tool_with_unusable_function_raises_config_error(function):
    with pytest.raises(ConfigError):
        FunctionTool(function, name="pay")


@pytest.mark.parametrize(
    "predicate",
    [
        lambda amount: amount == 5,
        lambda *, currency, amount: (currency, amount) == ("EUR", 5),
        lambda amount, **others: others == {"account": "a", "currency": "EUR"},
        lambda arguments: arguments == {"account": "a", "amount": 5, "currency": "EUR"},
        lambda args, /: args["amount"] == 5,
        lambda *, args: args["amount"] == 5,
        lambda **args: args["amount"] == 5,
        partial(lambda amount, limit: amount > limit, limit=4),
        partial(lambda amount, limit: amount > limit, Placeholder, 4),
        lambda: True,
    ],
)
def test_requires_approval_with_supported_signature_receives_validated_arguments(predicate, caplog):
    assert bind_transfer(predicate).requires_approval() is True
    assert not caplog.text


def test_requires_approval_with_tool_parameter_named_args_receives_that_argument():
    tool = FunctionTool(lambda args: args, "run", requires_approval=lambda args: args != ["ls"])
    assert tool.bind_arguments('{"args": ["ls"]}').requires_approval() is False


@pytest.mark.parametrize("result", [None, 0, "", []])
def test_requires_approval_with_non_bool_result_requires_approval(result, caplog):
    assert bind_transfer(lambda: result).requires_approval() is True
    assert "instead of a bool" in caplog.text


def test_requires_approval_before_explicit_evaluation_is_not_called():
    amounts = []
    bound_tool = bind_transfer(lambda amount: bool(amounts.append(amount)))
    bound_tool.execute()
    assert amounts == []
    assert bound_tool.requires_approval() is False
    assert amounts == [5]


@pytest.mark.parametrize(
    "predicate",
    [
        None,
        1,
        lambda call: True,
        lambda amout=0: True,
        lambda *args: True,
        lambda amount, /: True,
        lambda arguments, amount: True,
        AsyncCallable(),
        AsyncCallable().__call__,
    ],
)
def test_requires_approval_with_unsupported_value_raises_config_error(predicate):
    with pytest.raises(ConfigError, match="requires_approval"):
        FunctionTool(transfer_money, requires_approval=predicate)


@pytest.mark.parametrize(
    "tool", [transfer_money, FunctionTool(transfer_money), object()], ids=["function", "tool", "object"]
)
def test_plain_call_with_non_mapping_tool_raises_config_error(serve, tool):
    with pytest.raises(ConfigError, match=r"tools\[0\].*ToolLoop.*FunctionTool\(\.\.\.\)\.schema"):
        serve("a").provider().chat("hi", tools=[tool])


def test_plain_call_with_function_tool_schema_returns_tool_call(serve):
    provider = serve(Reply(Tool("transfer_money", {"amount": 5}))).provider()
    (call,) = provider.chat("hi", tools=[FunctionTool(transfer_money).schema]).tool_calls
    assert json.loads(call.arguments) == {"amount": 5}
