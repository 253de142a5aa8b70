"""The options that every trainer takes, each declared once with its type, its default and its help."""

import inspect
import os
import textwrap
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, TypedDict, TypeVar, get_args, get_type_hints

from .._devices import Device

Callback = Callable[[dict[str, float], Any], object]
Trainer = TypeVar("Trainer", bound=Callable[..., Any])


class Option(NamedTuple):
    help: str
    default: object = None


class RunOptions(TypedDict, total=False):
    epochs: Annotated[float | None, Option("A budget in passes over the data.")]
    steps: Annotated[int | None, Option("A budget in batches.")]
    minutes: Annotated[float | None, Option("A budget in time. Give one budget; the learning-rate schedule fits it.")]
    batch_size: Annotated[int | None, Option("Images in one step.")]
    lr: Annotated[float | None, Option("The peak learning rate.")]
    validation: Annotated[
        object,
        Option(
            "A share of the data, other data, or `(data, condition)`. The best model on it is returned. By default, a "
            "run of four epochs or more holds some out, and stops once they get worse. False trains on all, to the end."
        ),
    ]
    seed: Annotated[int, Option("Fixes the first weights, the order of the data and all noise.", 0)]
    device: Annotated[Device, Option('"auto", "cpu", "cuda" or "cuda:N".', "auto")]
    precision: Annotated[str, Option('Of training: "fp32", "bf16", or "auto" for bf16 where it is faster.', "auto")]
    progress: Annotated[bool, Option("Whether to show progress bars.", True)]
    callback: Annotated[
        Callback | None,
        Option("Called with each row of the history and the model so far. If it raises, the run is saved first."),
    ]
    out: Annotated[
        str | os.PathLike[str] | None,
        Option("The run folder; by default a new one under `runs/`. The same call on the same folder resumes."),
    ]


_DECLARED = {name: get_args(hint) for name, hint in get_type_hints(RunOptions, include_extras=True).items()}


def with_defaults(given: Mapping[str, object]) -> dict[str, Any]:
    for name in given.keys() - _DECLARED.keys():
        raise TypeError(f"training got an unexpected keyword argument {name!r}")
    return {name: given.get(name, option.default) for name, (_, option) in _DECLARED.items()}


def takes_run_options(trainer: Trainer) -> Trainer:
    """Spells out a trainer's `**run` in its signature, and in its docstring, which must end with its "Args:"."""
    signature = inspect.signature(trainer)
    own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=annotation)
        for name, (annotation, option) in _DECLARED.items()
    ]
    trainer.__signature__ = signature.replace(parameters=own + shared)  # type: ignore[attr-defined]
    text = inspect.getdoc(trainer) or ""
    entries = [f"{name}: {option.help}" for name, (_, option) in _DECLARED.items() if f"\n    {name}:" not in text]
    trainer.__doc__ = "\n".join([text, textwrap.indent("\n".join(entries), "    ")])
    return trainer
