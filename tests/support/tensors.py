"""Files with tensors as `torch.save` writes them, made without torch."""

import collections
import io
import pickle
import zipfile

import numpy as np

STORAGE_CLASSES = {
    "float64": "DoubleStorage",
    "float32": "FloatStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "int64": "LongStorage",
    "int32": "IntStorage",
    "int16": "ShortStorage",
    "int8": "CharStorage",
    "uint8": "ByteStorage",
    "bool": "BoolStorage",
}


class Tensor:
    """A view of the flat array `storage`. Views of one array share one storage in the file."""

    def __init__(self, storage, offset, shape, strides, dtype=None):
        self.storage = storage
        self.layout = offset, tuple(shape), tuple(strides)
        self.dtype = dtype or storage.dtype.name


def bfloat16(values):
    halves = (np.array(values, "<f4").view("<u4") >> 16).astype("<u2")
    return _whole(halves, "bfloat16")


def write_with_tensors(path, value):
    """The zip that `torch.save` writes for `value`, with each numpy array as a tensor."""
    stream = io.BytesIO()
    pickler = _TensorPickler(stream)
    pickler.dump(value)
    storages = {key: storage.tobytes() for key, storage in pickler.storages.values()}
    return write_pickle(path, stream.getvalue(), storages)


def write_pickle(path, pickled, storages=None, stem="dump"):
    """A torch zip around any bytes."""
    entries = {"data.pkl": pickled, "byteorder": "little", "version": "3\n"}
    entries |= {f"data/{key}": content for key, content in (storages or {}).items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(zipfile.ZipInfo(f"{stem}/{name}"), content)
    return path


def _whole(array, dtype=None):
    packed = np.array(array, order="C")
    strides = [stride // packed.itemsize for stride in packed.strides]
    return Tensor(packed.reshape(-1), 0, packed.shape, strides, dtype)


class _TensorPickler(pickle._Pickler):
    """The pure-Python pickler, because it can be made to name classes that are not installed."""

    def __init__(self, stream):
        super().__init__(stream, protocol=2)
        self.storages = {}

    def save(self, value, save_persistent_id=True):
        if not isinstance(value, np.ndarray | Tensor):
            super().save(value, save_persistent_id)
            return
        tensor = value if isinstance(value, Tensor) else _whole(value)
        self.write(b"ctorch._utils\n_rebuild_tensor_v2\n" + pickle.MARK)
        self._save_storage(tensor)
        for argument in (*tensor.layout, False, collections.OrderedDict()):
            self.save(argument)
        self.write(pickle.TUPLE + pickle.REDUCE)

    def _save_storage(self, tensor):
        storage = tensor.storage
        key, _ = self.storages.setdefault(id(storage), (str(len(self.storages)), storage))
        self.write(pickle.MARK)
        self.save("storage")
        self.write(f"ctorch\n{STORAGE_CLASSES[tensor.dtype]}\n".encode())
        for part in (key, "cpu", storage.size):
            self.save(part)
        self.write(pickle.TUPLE + pickle.BINPERSID)
