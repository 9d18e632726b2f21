"""Python values to buffers and back, without copying arrays.

Keras objects go first in the pickle, with the user's code as copies. The values follow, and find
them there, so a layer that two of the values share is shared on the other side too.
"""

import functools
import io
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module, metadata
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from hvdnb.errors import UsageError
from hvdnb.internals.keras import all_layers
from hvdnb.serialization import code, model_checks, tensorflow_objects, torch_objects
from hvdnb.serialization.buffers import check_limit
from hvdnb.serialization.fingerprints import instructions, is_installed_code, is_users_module
from hvdnb.serialization.keras_copies import Copies
from hvdnb.serialization.keras_files import Files
from hvdnb.serialization.keras_objects import is_a, is_keras_2, is_keras_object, library_of


def keras_version() -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("keras")
    return None


class Extension:
    """Changes how `pack` works, for another receiver than the notebook or a running worker."""

    # Smaller arrays go inside the pickle.
    smallest_buffer = 0

    def reduce(self, pickler: cloudpickle.Pickler, value: Any) -> Any:
        """Is asked first. None leaves the value to `pack`."""
        return None

    def attachments(self, keras_object: Any) -> Callable[[], None] | None:
        """A call to make on the other side, once all Keras objects are whole."""
        return None

    def saw(self, values: Iterable[Any]) -> None:
        """Gets all the objects that were packed."""


_PLAIN = Extension()


def pack(
    values: Mapping[str, Any], same_keras: bool = True, extension: Extension = _PLAIN
) -> list[memoryview]:
    """One pickle of `values`, which keeps shared references, and then its arrays' memory."""
    if any(map(code.is_code, values.values())):
        with suppress(UsageError):  # A module with a lock, say, has to be imported over there.
            return _pack(values, same_keras, extension, copies_pushed_code=True)
    return _pack(values, same_keras, extension, copies_pushed_code=False)


def _pack(
    values: Mapping[str, Any], same_keras: bool, extension: Extension, copies_pushed_code: bool
) -> list[memoryview]:
    finder = _Finder(copies_pushed_code, extension)
    finder.dump_values(values)
    if not finder.found:
        return finder.parts()
    found = list(finder.found.values())
    is_copyable = same_keras and not any(is_keras_2(value) for _, value in found)
    # From the most faithful way to the one that asks least of the sender's objects.
    refusal = ""
    for as_copies in (True, False) if is_copyable else (False,):
        for copies_modules in (True, False):
            way = Copies() if as_copies else Files(obstacle=refusal if is_copyable else "")
            pickler = _Pickler(copies_pushed_code, extension)
            try:
                pickler.dump_keras_objects(found, way, copies_modules)
            except _Refusal as error:
                refusal = refusal or str(error)
                continue
            pickler.dump_values(values)
            return pickler.parts()
    raise UsageError(refusal)


def unpack(parts: Sequence[Any]) -> dict[str, Any]:
    stream = io.BytesIO(parts[0])
    unpickler = pickle.Unpickler(stream, buffers=parts[1:])
    values = {}
    while stream.tell() < len(parts[0]):
        name, value = unpickler.load()
        if name is not None:
            values[name] = value
    return values


class _Refusal(Exception):
    """One way of sending Keras objects has failed, and another may work."""


class _Call:
    """Becomes a call on the other side."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


def _load_keras(library: str) -> None:
    if import_module(library).__name__ != library:
        raise UsageError(
            "This is a Keras 3 object, and the workers run Keras 2 (--legacy-keras). "
            "Build it in a %%hvd cell, or with `import tf_keras as keras` in the notebook."
        )


def _stays_in_pickle(apart: list, smallest: int, buffer: pickle.PickleBuffer) -> bool:
    if buffer.raw().nbytes < smallest:
        return True
    apart.append(buffer)
    return False


class _Pickler(cloudpickle.Pickler):
    """Writes one transfer."""

    def __init__(self, copies_pushed_code: bool, extension: Extension) -> None:
        self._stream = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []
        sort = functools.partial(_stays_in_pickle, self._buffers, extension.smallest_buffer)
        super().__init__(self._stream, protocol=5, buffer_callback=sort)
        self._extension = extension
        self._copies_pushed_code = copies_pushed_code
        self._sources = code.Sources()
        # Of what is being written: its name, its way if it is of Keras, and how its code goes.
        self._name = ""
        self._way: Copies | Files | None = None
        self._copies_modules = False
        self._leaves_code_behind = False

    def parts(self) -> list[memoryview]:
        parts = [self._stream.getbuffer(), *(buffer.raw() for buffer in self._buffers)]
        check_limit(sum(part.nbytes for part in parts))
        if self._extension is not _PLAIN:
            self._extension.saw(value for _, value in self.memo.copy().values())
        return parts

    def dump_values(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self._name = name
            self._copies_modules = self._copies_pushed_code and code.is_code(value)
            try:
                self.dump((name, value))
            except UsageError:
                raise
            except Exception as error:
                raise UsageError(
                    f"{name} ({type(value).__name__}) cannot be pickled: {error}. "
                    "Send the data that it is made from, and create it on the other side."
                ) from None

    def dump_keras_objects(
        self, found: list[tuple[str, Any]], way: Copies | Files, copies_modules: bool
    ) -> None:
        self._way, self._copies_modules = way, copies_modules
        for name, value in found:
            with self._refusing(name, value):
                self.dump((None, _Call(_load_keras, library_of(value))))
                self.dump((None, way.begin(name, value)))
                while waiting := way.waiting():
                    self.dump((None, _Call(*waiting)))
        with self._refusing(*found[0]):
            self.dump((None, _Call(*way.conclusion())))
        for name, value in found:
            with self._refusing(name, value):
                if attach := self._extension.attachments(value):
                    self.dump((None, _Call(attach)))
        settings = model_checks.keras_settings(found[0][1])
        self.dump((None, _Call(model_checks.compare_settings, *found[0], settings)))
        if isinstance(way, Files) or self._leaves_code_behind:
            for name, value in found:
                if sample := model_checks.sample(value):
                    self.dump((None, _Call(model_checks.check, name, value, *sample)))
        self._way = None

    @contextmanager
    def _refusing(self, name: str, value: Any) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise _Refusal(error) from None
        except Exception as error:
            cause = _unpicklable_attribute(value, error) or str(error)
            raise _Refusal(model_checks.refusal(name, value, cause)) from None

    def reducer_override(self, value: Any) -> Any:
        if (reduced := self._extension.reduce(self, value)) is not None:
            return reduced
        # A library that is not loaded has no values here, and loading Keras takes seconds.
        numpy, keras = sys.modules.get("numpy"), sys.modules.get("keras")
        if numpy and isinstance(value, numpy.ndarray):
            check_limit(value.nbytes)
            if isinstance(value, numpy.memmap):
                return numpy.asarray(value).__reduce_ex__(5)
            return NotImplemented
        if keras and isinstance(value, keras.callbacks.History):
            # Without its model, which would otherwise travel along unasked.
            state = {"history": value.history, "epoch": value.epoch, "params": value.params}
            return type(value), (), state
        if self._way or self._copies_modules:
            if type(value) is CodeType:
                return self._sources.reduce(value)
            if code.is_code(value):
                return self._reduce_code(value)
        if self._way and (reduced := self._way.reduce(value)):
            return reduced
        if reduced := tensorflow_objects.reduce(value, is_in_model=self._way is not None):
            return reduced
        return torch_objects.reduce(value) or super().reducer_override(value)

    def _reduce_code(self, value: Any) -> Any:
        by_value = functools.partial(cloudpickle.Pickler.reducer_override, self)
        if code.is_from_users_module(value):
            if not self._copies_modules:
                self._leaves_code_behind = True
                return by_value(value)
        elif not self._way or isinstance(value, ModuleType) or is_installed_code(value):
            return by_value(value)
        if isinstance(value, FunctionType):
            steps = instructions(value.__code__)
            imports = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
            self._leaves_code_behind |= any(map(is_users_module, imports))
            if "<" in value.__code__.co_qualname and not code.is_from_users_module(value):
                return by_value(value)  # A closure or a lambda, which the receiver cannot look up.
        return code.reduce(value, by_value, with_data=self._way is not None)


class _Finder(_Pickler):
    """Writes a transfer that is good only if no Keras object turns up, and lists those that do."""

    def __init__(self, copies_pushed_code: bool, extension: Extension = _PLAIN) -> None:
        super().__init__(copies_pushed_code, extension)
        self.found: dict[int, tuple[str, Any]] = {}

    def reducer_override(self, value: Any) -> Any:
        if is_keras_object(value):
            self.found[id(value)] = self._name, value
            return object, ()
        return super().reducer_override(value)


def _unpicklable_attribute(root: Any, error: Exception) -> str | None:
    """Looks for the attribute of the user's own layers that gives this error."""
    for layer in all_layers(root) if is_a(root, "Layer") else [root]:
        if not is_installed_code(type(layer)):
            for name, value in vars(layer).items():
                try:
                    _Finder(False).dump(value)
                except Exception as own:
                    if str(own) == str(error):
                        return f"{type(layer).__name__}.{name} cannot be pickled: {error}"
    return None
