import io
import sys
import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

from sbitool.files.reading import read_pairs, read_table

THETA = np.arange(24.0).reshape(12, 2)
X = np.arange(36, dtype=np.int16).reshape(12, 3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("theta.npy", THETA)
    np.save("x.npy", X)
    np.savez_compressed("pairs.npz", theta=THETA, x=X)
    torch.save({"theta": torch.tensor(THETA, requires_grad=True), "x": torch.tensor(X)}, "pairs.pt")
    torch.save((torch.tensor(THETA), list(torch.tensor(X))), "tuple.pt")
    with h5py.File("pairs.h5", "w") as file:
        file["run/theta"] = THETA
        file.create_dataset("run/x", data=X, compression="gzip")
    frame = pd.DataFrame({"name": "run", "b": THETA[:, 1], "A": THETA[:, 0], "x": list(X)})
    frame.set_axis(np.arange(12) ** 2).to_parquet("pairs.parquet")


@pytest.mark.parametrize(
    "sources",
    [
        ("theta.npy", "x.npy"),
        ("pairs.npz:theta", "pairs.npz:x"),
        ("pairs.npz", "pairs.npz"),
        ("pairs.pt:theta", "pairs.pt"),
        ("tuple.pt:0", "tuple.pt:1"),
        ("pairs.h5:/run/theta", "pairs.h5:run/x"),
        ("pairs.parquet", "pairs.parquet:x"),
    ],
)
def test_each_format_gives_the_same_pairs(sources):
    theta, x = read_pairs(*sources, ["a", "b"])
    np.testing.assert_array_equal(theta.values, THETA)
    np.testing.assert_array_equal(x.values, X)


def test_parquet_leaves_out_its_index_and_text():
    table = read_table("pairs.parquet")
    assert (table.names, table.skipped) == (["b", "A"], ["name"])


def test_an_array_for_each_parameter():
    np.savez("named.npz", b=THETA[:, 1], a=THETA[:, 0], x=X)
    np.testing.assert_array_equal(read_table("named.npz", ["a", "b"]).values, THETA)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("pairs.npz", "holds the arrays theta, x"),
        ("pairs.npz:thta", "Did you mean 'theta'"),
        ("theta.npz", "does not exist. Did you mean 'theta.npy'"),
        (".", "is a folder"),
    ],
)
def test_a_wrong_name_gets_the_right_one(source, message):
    with pytest.raises(ValueError, match=message):
        read_table(source)


class Marker:
    """Leaves a file behind if it is ever unpickled."""

    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize("name", ["objects.npy", "objects.npz", "objects.pt"])
def test_no_reader_unpickles(name, tmp_path):
    np.save("objects.npy", np.array([Marker()]))
    np.savez("objects.npz", np.array([Marker()]))
    torch.save(Marker(), "objects.pt")
    with pytest.raises(ValueError, match="pickled"):
        read_table(name)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("rows", "message"), [(10**12, "the limit is"), (10**6, "cut short|never")]
)
def test_a_size_that_a_header_claims_is_checked_first(rows, message, tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (rows, 2)}
    np.lib.format.write_array_header_1_0(header, claim)
    (tmp_path / "big.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile("big.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with h5py.File("big.h5", "w") as file:
        file.create_dataset("x", (rows, 2), "f8", chunks=(100, 2))
    for name in "big.npy", "big.npz", "big.h5":
        with pytest.raises(ValueError, match=message):
            read_table(name)


def test_an_expanded_tensor_counts_at_its_full_size():
    torch.save(torch.zeros(1).expand(10**6, 10**6), "big.pt")
    with pytest.raises(ValueError, match="the limit is"):
        read_table("big.pt")


@pytest.mark.parametrize("name", ["x.npy", "pairs.npz", "pairs.pt", "pairs.h5", "pairs.parquet"])
def test_a_damaged_file_is_named(name, tmp_path):
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:150])
    with pytest.raises(ValueError, match=name):
        read_table(name, key="x")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ValueError, match=r"sbitool\[formats\]"):
        read_table("pairs.h5")
