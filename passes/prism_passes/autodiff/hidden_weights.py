"""Weights that an exporter has put elsewhere than among the main graph's initializers."""

import fnmatch
import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from prism_passes.autodiff.origins import unused_name
from prism_passes.autodiff.parameters import float_type, weights
from prism_passes.dialect.program import Node, Program
from prism_passes.transforms.local_functions import InlineFunctions
from prism_passes.transforms.passes import Pass


@dataclass(frozen=True)
class ExposeWeights(Pass[dict[str, str]], name="expose-weights"):
    """Move the float initializers of subgraphs to the main graph, and make initializers of the Constants in `wrt`."""

    wrt: Collection[str] = ()

    def apply(self, program: Program) -> dict[str, str]:
        """Returns the name that each of them had, by the one that it has."""
        InlineFunctions().run(program)
        body = program.main.body
        outer, first = set(body.nodes()), body.nodes(structural=True)[0]
        floats = [node for node in body.walk() if node.is_a("Constant") and float_type(program, node.results[0])]
        # Beside initializers, a Constant is a mask or a table, which no glob should catch.
        globs = () if weights(program, as_stored=True) else self.wrt
        hidden = [x for x in floats if (x not in outer if x.is_initializer else self._is_named(x, globs))]
        uses = Counter(program.names.values())
        taken = {*uses, *program.main.result_names}
        old_names = {node: program.names.setdefault(node.results[0], "weight") for node in hidden}
        for node, name in old_names.items():
            node.is_initializer, (value,) = True, node.results
            if node not in outer:
                # Branches may use one name twice, and one that returns the weight must still define its name.
                if uses[name] != 1 or any(user.is_structural for user in program.users(value)):
                    program.names[value] = unused_name(name, taken)
                node.move_before(first)
        return {program.names[node.results[0]]: name for node, name in old_names.items()}

    def _is_named(self, constant: Node, globs: Collection[str]) -> bool:
        program, (value,) = constant.program, constant.results
        name, size = program.names.get(value, ""), math.prod(x or 0 for x in program.shape(value) or ())
        return name in self.wrt or (size > 1 and any(fnmatch.fnmatchcase(name, glob) for glob in globs))
