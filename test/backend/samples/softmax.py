from samples import Sample, normal, sampler


@sampler("Softmax", "LogSoftmax", "Hardmax")
def spanning_trailing_axes(kind, random):
    for axis in 0, 1, -1:
        yield Sample(kind, [normal(random, 2, 3, 4)], {"axis": axis}, opset=11)
