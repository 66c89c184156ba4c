"""The stateless rewrite by itself: a custom pass for Inductor, and the `"mixpass"` backend of `torch.compile`."""

import functools
import inspect
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from torch.fx import Graph, GraphModule, Node

from mixpass import torch_private
from mixpass.compiler.builder import Builder
from mixpass.compiler.canonical.canonical_copy import CanonicalCopy
from mixpass.compiler.passes.fuse_attention import fuse_softmaxes
from mixpass.compiler.report import Report
from mixpass.errors import ConfigError, UnsupportedModelError
from mixpass.patterns.scores import attention_softmaxes

HOOK = "joint_custom_pre_pass"


class PatternPass(torch_private.CustomGraphPass):
    """A pass that rewrites a normalised copy of Inductor's graph. `docs/toolkit.md` shows how to write one."""

    @abstractmethod
    def rewrite(self, graph: Graph) -> list[Node]:
        """Returns the nodes that it added. Whatever is computed from them takes the place of its original."""

    def __call__(self, graph: Graph) -> None:
        with torch_private.disable_current_modes():  # matchers compute on real tensors
            canonical = CanonicalCopy(graph)
            canonical.carry_back(self.rewrite(canonical.graph))

    def uuid(self) -> bytes:
        """Inductor's caches are keyed on it: the sources of the toolkit and of the subclass, and its settings."""
        folders = (Path(__file__).parent / name for name in ("compiler", "ops", "patterns"))
        sources = sorted(file for folder in folders for file in folder.rglob("*.py"))
        files = [__file__, *sources, inspect.getfile(self.rewrite)]
        return torch_private.get_hash_for_files(
            tuple(map(str, files)), extra=repr((type(self).__qualname__, vars(self)))
        )


class LatentAttentionPass(PatternPass):
    """Replaces multi-head latent attention with `torch.ops.mixpass.latent_attention`.

    Other attention stays as it is, with a warning that gives the reason. With `strict`, a graph that has attention
    but none that can be rewritten raises UnsupportedModelError.
    """

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict

    def rewrite(self, graph: Graph) -> list[Node]:
        fused = fuse_softmaxes(Builder(graph), attention_softmaxes(graph), refused := Report())
        if self.strict and not fused:
            refused.raise_if_refused()
        for finding in refused.findings:
            warnings.warn(f"mixpass leaves the attention of {finding.path} as it is: {finding.reason}", stacklevel=1)
        return fused


def _refuse(reason: str, *_: Any) -> NoReturn:
    raise UnsupportedModelError(reason)


def backend(
    module: GraphModule, examples: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    """Inductor with the strict pass. `mode` and `options` are Inductor's."""
    settings = (torch_private.list_mode_options(mode) if mode else {}) | (options or {})
    if HOOK in settings:
        raise ConfigError(f'backend="mixpass" sets {HOOK} itself; call LatentAttentionPass from your own pass instead')
    try:
        return torch_private.compile_fx(
            module, examples, config_patches={**settings, HOOK: LatentAttentionPass(strict=True)}
        )
    except UnsupportedModelError as error:
        return functools.partial(_refuse, str(error))  # raised here, it would be reported as a fault of the compiler
