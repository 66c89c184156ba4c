"""The stateless rewrite by itself: a custom pass for Inductor, and the `"mixpass"` backend of `torch.compile`."""

import functools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from torch._inductor import list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, GraphModule
from torch.utils._python_dispatch import _disable_current_modes

from mixpass.compiler.builder import Builder
from mixpass.compiler.fuse_attention import fuse_attention
from mixpass.compiler.report import Report
from mixpass.compiler.sketch import Sketch
from mixpass.errors import ConfigError, UnsupportedModelError
from mixpass.patterns.attention import match_attention
from mixpass.patterns.graph import Refusal, scope
from mixpass.patterns.scores import attention_softmaxes

HOOK = "joint_custom_pre_pass"


@functools.cache
def _sources() -> tuple[str, ...]:
    package = Path(__file__).parent
    return tuple(
        str(file) for folder in ("", "compiler", "patterns") for file in sorted((package / folder).glob("*.py"))
    )


class LatentAttentionPass(CustomGraphPass):
    """Replaces multi-head latent attention with `torch.ops.mixpass.latent_attention`.

    Other attention stays as it is, with a warning that gives the reason. With `strict`, a graph that has attention
    but none that can be rewritten raises UnsupportedModelError.
    """

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict

    def __call__(self, graph: Graph) -> None:
        with _disable_current_modes():  # the matcher computes on real tensors
            self._rewrite(graph)

    def _rewrite(self, graph: Graph) -> None:
        sketch, refused, fused = Sketch(graph), Report(), []
        build = Builder(sketch.graph)
        for softmax in attention_softmaxes(sketch.graph):
            try:
                match = match_attention(softmax)
                if isinstance(match, Refusal):
                    raise match
                fused.append(fuse_attention(build, match))
            except Refusal as refusal:
                refused.refuse(scope(softmax), refusal.reason)
        if self.strict and not fused:
            refused.raise_if_refused()
        for finding in refused.findings:
            warnings.warn(f"mixpass leaves the attention of {finding.path} as it is: {finding.reason}", stacklevel=1)
        sketch.carry_back(fused)

    def uuid(self) -> bytes:
        """Inductor's caches are keyed on it."""
        return get_hash_for_files(_sources(), extra=f"strict={self.strict}")


def _refuse(reason: str, *_: Any) -> NoReturn:
    raise UnsupportedModelError(reason)


def backend(
    module: GraphModule, examples: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Inductor with the strict pass. `mode` and `options` are Inductor's."""
    settings = (list_mode_options(mode) if mode else {}) | (options or {})
    if HOOK in settings:
        raise ConfigError(f'backend="mixpass" sets {HOOK} itself; call LatentAttentionPass from your own pass instead')
    try:
        return compile_fx(module, examples, config_patches={**settings, HOOK: LatentAttentionPass(strict=True)})
    except UnsupportedModelError as error:
        return functools.partial(_refuse, str(error))  # raised here, it would be reported as a fault of the compiler
