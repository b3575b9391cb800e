"""What the sampler's linear layers gave for each token, so that the trainer need not multiply it out again.

The rest of a layer is cheap, and the trainer repeats it for autograd.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Module

from toolrl.modeling.prefix_tree import Branch, PrefixTree

_ROOT = -1
_ABSENT = -2


class ForwardRecord:
    """A trie of the first `capacity` nodes that the sampler computes. Clear it before the weights change."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.nodes_read = 0
        self._rows: dict[tuple[int, int], int] = {}  # By the parent's row and the token.
        self._row_of_slot: dict[int, int] = {}
        self._outputs: dict[Module, Tensor] = {}  # They outlive a step, as new ones would fragment the heap.
        self._written = self._read = self._absent = torch.zeros(0, dtype=torch.long)

    def clear(self) -> None:
        self._rows.clear()
        self._row_of_slot.clear()

    def begin_writing(self, branches: list[Branch], tokens: list[int]) -> None:
        """Before a pass of the sampler, whose paths are slots of a cache that uses them again."""
        written = []
        for branch in branches if len(self._rows) < self._capacity else ():
            known = len(branch.path) - branch.new
            row = self._row_of_slot[branch.path[known - 1]] if known else _ROOT
            for node, slot in enumerate(branch.path[known:], branch.first_query):
                edge = row, tokens[node]
                if edge not in self._rows and len(self._rows) < self._capacity:
                    self._rows[edge] = len(self._rows)
                    written.append(node)
                row = self._row_of_slot[slot] = self._rows.get(edge, _ABSENT)
        self._written = torch.tensor(written, dtype=torch.long)

    @torch.inference_mode()
    def write(self, layer: Module, outputs: Tensor) -> None:
        if count := len(self._written):
            if layer not in self._outputs:
                self._outputs[layer] = outputs.new_empty(self._capacity, outputs.shape[1])
            end = len(self._rows)
            torch.index_select(outputs, 0, self._written, out=self._outputs[layer][end - count : end])

    def begin_reading(self, tree: PrefixTree) -> None:
        """Before a pass of the trainer."""
        rows = []
        for ids, branch in zip(tree.ids, tree.branches, strict=True):
            path = [_ROOT]
            for token in ids:
                path.append(self._rows.get((path[-1], token), _ABSENT))
            rows += path[-branch.new :]
        found = torch.tensor(rows, dtype=torch.long)
        self._read, self._absent = found.clamp(min=0), (found == _ABSENT).nonzero()[:, 0]
        self.nodes_read += len(self._read) - len(self._absent)

    def read(self, layer: Module, inputs: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """What `compute(inputs)` gives. It runs only on the nodes that the record lacks."""
        if layer not in self._outputs or len(self._absent) == len(self._read):
            return compute(inputs)
        outputs = self._outputs[layer].index_select(0, self._read)
        return outputs.index_copy_(0, self._absent, compute(inputs[self._absent])) if len(self._absent) else outputs
