import functools

import numpy as np

from samples import Sample, normal, sampler

EQUATIONS = {
    "nc...,c->n...": [(2, 3, 4, 5), (3,)],
    "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "abc,cde->abde": [(2, 3, 4), (4, 5, 6)],
    "bijk,bkjl->bli": [(2, 3, 4, 5), (2, 5, 4, 6)],
    "bxyc,bcz->bxyz": [(2, 3, 4, 5), (2, 5, 6)],
    "ij,jk,kl,l->i": [(2, 3), (3, 4), (4, 5), (5,)],
    "i,i,i->": [(3,), (3,), (3,)],
    "iji,jkk->ik": [(3, 2, 3), (2, 4, 4)],
    "iii": [(3, 3, 3)],
    "b A, A a": [(2, 3), (3, 4)],
    "bA": [(2, 3)],
    "...ij,...jk": [(2, 1, 3, 4), (1, 5, 4, 2)],
    "ij,kl->ljk": [(2, 3), (4, 5)],
    ",ij->ji": [(), (2, 3)],
    "ij,jk->ik": [(2, 0), (0, 3)],
}


@sampler("Einsum")
def equations(kind, random):
    for equation, shapes in EQUATIONS.items():
        operands = [normal(random, *shape) for shape in shapes]
        yield Sample(kind, operands, {"equation": equation}, formula=functools.partial(np.einsum, equation), atol=1e-5)
    large = random.integers(-(2**30), 2**30, (2, 3, 3))
    yield Sample(kind, [large[0], large[1]], {"equation": "ij,kj"}, formula=functools.partial(np.einsum, "ij,kj"))
