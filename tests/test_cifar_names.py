"""The class names of a CIFAR-10 directory."""

from moreau_compile.data import Cifar10


def test_each_line_is_one_class_name(tmp_path):
    (tmp_path / "data_batch_1.bin").write_bytes(bytes(3073))
    (tmp_path / "batches.meta.txt").write_bytes(b"red car\r\n dog \r\n\r\n")
    assert Cifar10(path=tmp_path).load_sample().preprocessing.class_names == ["red car", "dog"]
