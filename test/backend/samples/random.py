from samples import Sample, sampler


@sampler("Bernoulli")
def certain_outcomes(kind, random):
    outcomes = random.integers(2, size=(3, 4))
    yield Sample(kind, [outcomes.astype("f4")], expected=[outcomes.astype("f4")])
    yield Sample(kind, [outcomes.astype("f8")], {"dtype": 7, "seed": 2.0}, opset=15, expected=[outcomes])
