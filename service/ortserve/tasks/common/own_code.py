"""Runs a user's hooks or chain, with the files and modules that its bundle holds."""

import builtins
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from ortserve.errors import SourceError, first_line

_PACKAGE = "ortserve_hooks"
_naming = threading.RLock()


class OwnCode:
    """Keeps its modules private, since two models, or two versions of one, may each have a `helpers` module."""

    def __init__(self, folder: Path, files: Sequence[str], is_lasting: bool = False) -> None:
        """User code may open `files` at any time, so they are copied unless `folder` stays unchanged (`is_lasting`)."""
        self.folder = folder
        self._names = {name.partition("/")[0].removesuffix(".py") for name in files if name.endswith(".py")}
        self._modules: dict[str, ModuleType] = {}
        self._importing = threading.RLock()
        self._displaced: dict[str, ModuleType | None] | None = None
        self._builtins = vars(builtins) | {"__import__": self._import}
        if len(files) > 1 and not is_lasting:
            self.folder = Path(tempfile.mkdtemp(prefix="ortserve-files-"))
            weakref.finalize(self, _remove, self.folder, os.getpid())
            for name in files:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / name, self.folder / name)

    def run(self, file_name: str) -> ModuleType:
        try:
            with self._under_plain_names() if len(self._names) > 1 else nullcontext():
                return self._executed(Path(file_name).stem, self.folder / file_name)
        except (Exception, SystemExit) as error:
            advice = (
                ". It runs in the server, with only those files beside it that `files` lists in model.yaml; open one "
                'as Path(__file__).with_name("scaler.json")'
            )
            is_missing = isinstance(error, FileNotFoundError | ImportError)
            raise SourceError(f"importing {file_name} failed: {first_line(error)}{advice * is_missing}") from error

    @contextmanager
    def _under_plain_names(self) -> Iterator[None]:
        """Puts the user's modules in `sys.modules` while the code first runs, since pickle finds classes only there."""
        with _naming:
            self._displaced = {}
            try:
                yield
            finally:
                for name, module in self._displaced.items():
                    sys.modules.pop(name, None)
                    sys.modules.update({name: module} if module else {})
                self._displaced = None

    def _import(self, name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if level:
            name = resolve_name("." * level + name, scope["__package__"]).removeprefix(_PACKAGE).removeprefix(".")
        elif name.partition(".")[0] not in self._names:
            return builtins.__import__(name, scope, local, fromlist, level)
        with self._importing:  # or another thread would get a module that has run only in part
            module = self._module(name)
            for each in fromlist or ():
                if not hasattr(module, each) and self._file_of(inner := f"{name}.{each}".removeprefix(".")):
                    self._module(inner)
        return module if fromlist else self._module(name.partition(".")[0])

    def _module(self, name: str) -> ModuleType:
        if name in self._modules:
            return self._modules[name]
        if not (file := self._file_of(name)):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        above, _, last = name.rpartition(".")
        parent = self._module(above) if name else None
        module = self._modules.get(name) or self._executed(name, file)  # its package may have imported it just now
        if parent:
            setattr(parent, last, module)
        if name and self._displaced is not None:
            self._displaced.setdefault(name, sys.modules.get(name))
            sys.modules[name] = module
        return module

    def _file_of(self, name: str) -> Path | None:
        path = self.folder.joinpath(*name.split("."))
        if name and (file := path.with_name(f"{path.name}.py")).is_file():
            return file
        return path / "__init__.py" if path.is_dir() else None

    def _executed(self, name: str, file: Path) -> ModuleType:
        module = self._modules[name] = ModuleType(f"{_PACKAGE}.{name}".removesuffix("."))
        sys.modules[module.__name__] = module  # dataclasses and pydantic look their module up
        module.__file__ = str(file)
        module.__package__ = module.__name__ if file.stem == "__init__" else module.__name__.rpartition(".")[0]
        vars(module)["__builtins__"] = self._builtins
        try:
            code = file.read_bytes() if file.stem != "__init__" or file.exists() else b""
            exec(compile(code, file.relative_to(self.folder), "exec", dont_inherit=True), vars(module))
        except BaseException:
            del self._modules[name]
            raise
        finally:
            if sys.modules.get(module.__name__) is module:  # or it would outlive its model
                del sys.modules[module.__name__]
        return module


def _remove(folder: Path, owner: int) -> None:
    if owner == os.getpid():  # a forked child must not remove the folder
        shutil.rmtree(folder, ignore_errors=True)
