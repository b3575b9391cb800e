"""Whether a model can run over a prefix tree. No list of names decides that: the tree pass has to prove itself.

The sampler and the trainer share that code, so their agreement shows nothing. Only transformers' own pass does.
"""

import contextlib
import functools
import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils import parametrize

from toolrl.errors import describe
from toolrl.modeling.flex_tree import FlexTreeAttention
from toolrl.modeling.fused import FusedDecoder, can_fuse, plain_linear
from toolrl.modeling.hardware import Hardware, computing_in
from toolrl.modeling.prefix_tree import PrefixTree
from toolrl.modeling.recurrent import patch_recurrent_layers
from toolrl.modeling.tree_attention import ATTENTION_NAME, TreeAttention
from toolrl.modeling.tree_cache import PrefixCache
from toolrl.modeling.tree_pass import Head, tree_hidden

_LAYER_TYPES = {"full_attention", "attention", "sliding_attention", "conv", "linear_attention"}
_TOLERANCE = 2e-3  # the largest relative error in any token's logits that float32's rounding explains
_GRADIENT_TOLERANCE = 0.05  # enough for bfloat16
_SHARED = 5
_FLEX_DEVICES = ("cuda",)


@dataclass(frozen=True)
class FastPath:
    """What the comparison found."""

    why_not: str | None = None
    fused: bool = False  # The fused CPU layers agree too.

    def __bool__(self) -> bool:
        return self.why_not is None

    @property
    def note(self) -> str:
        return f"This model takes the plain path, which is slower and shares no prefixes, because {self.why_not}."

    def fuses(self, model: Any, dtype: torch.dtype) -> bool:
        """The fused layers add an adapter to its weight, where 16 bits would round a small one away."""
        return self.fused and (dtype == torch.float32 or not hasattr(model, "peft_config"))


def why_not_by_config(config: Any, context: int | None = None) -> str | None:
    """What only a long input would show. `context` is the longest that there will be."""
    config = config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        return f"it has {' and '.join(sorted(others))} layers"
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        limit = each.get("original_max_position_embeddings") or getattr(config, "original_max_position_embeddings", 0)
        if each.get("rope_type") == "longrope" and (context or config.max_position_embeddings) > limit:
            return f"its position encoding changes past {limit} tokens. Set `generation.max_context` to that"
    return None


def _window(config: Any) -> int | None:
    layers = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) if not layers or "sliding_attention" in layers else None


def _probe_rows(vocabulary: int) -> list[list[int]]:
    """They fork twice. Ids start at 300, above most vocabularies' control tokens."""
    ids = random.Random(0).choices(range(min(300, vocabulary // 2), min(vocabulary, 3000)), k=24)
    return sorted([ids[:12], ids[:9] + ids[12:15], ids[:_SHARED] + ids[15:22]])


def _tree_error(
    model: Any,
    rows: list[list[int]],
    expected: torch.Tensor,
    decoder: FusedDecoder | None,
    kind: type[TreeAttention] = TreeAttention,
) -> float:
    """In two passes, as training and sampling run it: the shared prefix, and then the rest."""
    prefix = PrefixCache(shared=True)
    for known, cache, part in ((0, prefix, [rows[0][:_SHARED]]), (_SHARED, PrefixCache(prefix), rows)):
        tree = PrefixTree(known)
        paths = [tree.add(ids) for ids in part]
        attention = kind(tree.branches, model.device, cache)
        hidden = cache.extend("hidden", tree_hidden(model, attention, tree.tokens, tree.positions, decoder)[0])
    if attention.windows - {None} != {_window(model.config.get_text_config())} - {None}:
        raise NotImplementedError("its layers don't tell the attention of their sliding window")
    logits = Head(model)(hidden)[torch.tensor(paths)].float()  # (rows, tokens, vocabulary)
    logits, expected = (each - each.mean(-1, keepdim=True) for each in (logits, expected))
    return ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


class _ToFloat32(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


@contextlib.contextmanager
def _in_float32(model: Any) -> Iterator[None]:
    """Each weight is cast as it is read, so no copy of the model is made.

    In bfloat16, rounding alone moves granite's logits by 12%, which is more than many a real fault would.
    """
    narrow = [
        (module, name)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.dtype in (torch.bfloat16, torch.float16)
    ]
    for module, name in narrow:
        parametrize.register_parametrization(module, name, _ToFloat32(), unsafe=True)
    try:
        yield
    finally:
        for module, name in narrow:
            parametrize.remove_parametrizations(module, name, leave_parametrized=False)


def _attention_gradient(config: Any, kind: type[TreeAttention], hardware: Hardware) -> torch.Tensor:
    """Of random queries, keys and values, as training computes it: in several blocks, below a shared prefix."""
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    settings = size**-0.5, _window(config), getattr(config, "attn_logit_softcapping", None)
    generator = torch.Generator().manual_seed(0)
    start = [0] * 70
    prefix = PrefixCache(shared=True)
    passes = [
        (0, prefix, [start]),
        (len(start), PrefixCache(prefix), [start + [1] * 150, start + [1] * 40 + [2] * 110]),
    ]
    gradients: list[torch.Tensor] = []
    for known, cache, rows in passes:
        tree = PrefixTree(known)
        for ids in rows:
            tree.add(ids)
        shapes = [(len(tree.tokens), heads, size) for heads in (config.num_attention_heads, key_heads, key_heads)]
        inputs = [torch.randn(shape, generator=generator).to(hardware.device, hardware.dtype) for shape in shapes]
        query, key, value = (each.requires_grad_() for each in inputs)
        with torch.enable_grad():
            with computing_in(hardware.dtype, hardware.device):
                output = kind(tree.branches, hardware.device, cache).attend(0, query, key, value, *settings)
            gradients += torch.autograd.grad(output.float().square().sum(), inputs)
    return torch.cat([each.float().flatten() for each in gradients])


@torch.no_grad()
def flex_agrees(model: Any, dtype: torch.dtype) -> bool:
    """Whether training may use FlexAttention. It is compiled for this GPU here, so anything may go wrong."""
    model = model.get_base_model() if hasattr(model, "peft_config") else model
    if model.device.type not in _FLEX_DEVICES or not fast_path(model):
        return False
    rows = _probe_rows(model.get_input_embeddings().num_embeddings)
    was_training = model.training
    try:
        config = model.config.get_text_config()
        hardware = Hardware(model.device, dtype)
        tiles, flex = (_attention_gradient(config, kind, hardware) for kind in (TreeAttention, FlexTreeAttention))
        with _in_float32(model.eval()):
            expected = model(input_ids=torch.tensor(rows, device=model.device), use_cache=False).logits
            error = _tree_error(model, rows, expected, None, FlexTreeAttention)
        return error <= _TOLERANCE and bool((flex - tiles).norm() <= _GRADIENT_TOLERANCE * tiles.norm())
    except Exception:
        logging.getLogger(__name__).warning("FlexAttention can't be used", exc_info=True)
        return False
    finally:
        model.train(was_training)


@torch.no_grad()
def _compare(model: Any) -> FastPath:
    rows = _probe_rows(model.get_input_embeddings().num_embeddings)
    with _in_float32(model):
        expected = model(input_ids=torch.tensor(rows, device=model.device), use_cache=False).logits
    layers = getattr(model.config.get_text_config(), "layer_types", None) or []
    if patch_recurrent_layers(model.get_decoder()) < layers.count("conv") + layers.count("linear_attention"):
        return FastPath("its kind of recurrent layer can't follow a tree")
    model.set_attn_implementation(ATTENTION_NAME)
    error = _in_float32(model)(functools.partial(_tree_error, model, rows, expected))
    if not (found := error(None)) <= _TOLERANCE:
        return FastPath(f"its logits over a tree differ from transformers' own by {found:.1%}")
    try:
        return FastPath(fused=can_fuse(model) and error(FusedDecoder(model, plain_linear)) <= _TOLERANCE)
    except (AttributeError, RuntimeError, TypeError, ValueError):  # its layers are made of other parts
        logging.getLogger(__name__).debug("The fused layers don't fit this model", exc_info=True)
        return FastPath()


def fast_path(model: Any, context: int | None = None) -> FastPath:
    """The first call compares, and switches the model's attention if they agree. The model keeps the answer."""
    model = model.get_base_model() if hasattr(model, "peft_config") else model
    if not hasattr(model, "toolrl_fast_path"):
        attention, training = model.config._attn_implementation, model.training
        try:
            why_not = why_not_by_config(model.config, context)
            found = FastPath(why_not) if why_not else _compare(model.eval())
        except Exception as error:  # any architecture can come, and fail in its own way
            logging.getLogger(__name__).debug("The tree pass fails for this model", exc_info=True)
            known = isinstance(error, NotImplementedError)
            found = FastPath(str(error) if known else f"the tree pass fails with {describe(error)[:200]}")
        if not found and model.config._attn_implementation != attention:
            model.set_attn_implementation(attention)
        model.train(training).toolrl_fast_path = found
    return model.toolrl_fast_path
