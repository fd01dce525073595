import numpy as np

from samples import Sample, normal, sampler
from support import data_of, onnx_cases


def as_complex(x):
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def as_parts(z):
    return np.stack([z.real, z.imag], -1) if np.iscomplexobj(z) else z[..., None]


@sampler("DFT")
def lengths_and_sides(kind, random):
    def sample(shape, length=None, inverse=0, onesided=0, dtype="f4"):
        transform = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][onesided]
        return Sample(
            kind,
            [normal(random, *shape, dtype=dtype), *[np.array(length)] * bool(length)],
            {"inverse": inverse, "onesided": onesided},
            opset=17,
            formula=lambda x, *_: as_parts(transform(as_complex(x), length, axis=1)),
            atol=(2e-6 if dtype == "f4" else 1e-14) * shape[1] ** 0.5,
            rtol=1e-4 if dtype == "f4" else 1e-12,
        )

    for length in None, 4, 9:
        yield sample((2, 7, 3, 2), length)
        yield sample((2, 7, 1), length, onesided=1)
        yield sample((2, 4, 2), length, inverse=1, onesided=1)
    yield sample((2, 6, 1), inverse=1, dtype="f8")
    yield sample((2, 1000, 1), 1200, onesided=1)
    yield sample((1, 1300, 2), 1155, inverse=1)
    yield sample((1, 601, 2), inverse=1, onesided=1)
    (x, axis), attributes = data_of(onnx_cases()["test_dft_inverse"])[0].values(), {"inverse": 1}
    exact = as_parts(np.fft.ifft(as_complex(x.astype("f8")), axis=axis))
    yield Sample(kind, [x, None, axis], attributes, expected=[exact.astype("f4")], rtol=1e-3, atol=1e-7)


@sampler("STFT")
def frames(kind, random):
    def formula(signal, step, window, *_):
        starts = np.arange(0, signal.shape[1] - 5, step)[:, None]
        spectra = np.fft.fft(as_complex(signal)[:, starts + np.arange(6)] * (1 if window is None else window))
        return as_parts(spectra[:, :, : 4 if signal.shape[2] == 1 else 6])

    step, window = np.array(4), normal(random, 6)
    yield Sample(kind, [normal(random, 2, 21, 1), step, window], formula=formula, atol=1e-5)
    yield Sample(
        kind, [normal(random, 2, 21), step, window], formula=lambda x, *rest: formula(x[..., None], *rest), atol=1e-5
    )
    yield Sample(kind, [normal(random, 2, 18, 2), step, None, np.array(6)], {"onesided": 0}, formula=formula, atol=1e-5)


@sampler("HannWindow", "HammingWindow", "BlackmanWindow")
def windows(kind, random):
    for periodic, datatype in (0, 1), (1, 11):
        attributes = {"periodic": periodic, "output_datatype": datatype}
        yield Sample(kind, [np.array(9)], attributes, opset=17, constants=(0,) * periodic)


@sampler("MelWeightMatrix")
def speech(kind, random):
    for bands, length, low in (80, 400, 0), (40, 512, 125):
        yield Sample(kind, [*map(np.array, (bands, length, 16000)), np.array(low, "f4"), np.array(7600, "f4")])
