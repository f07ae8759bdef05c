"""scikit-learn's protocol for a transformer, without depending on scikit-learn."""

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from ._arrays import Tensor, to_numpy
from ._options import materialize_iterators

if TYPE_CHECKING:
    from typing_extensions import Self


def create_not_fitted_error(message: str) -> Exception:
    """scikit-learn's `NotFittedError`, or without scikit-learn an error with the same base classes."""
    try:
        from sklearn.exceptions import NotFittedError
    except ImportError:
        return _NotFittedError(message)
    error: Exception = NotFittedError(message)
    return error


class _NotFittedError(ValueError, AttributeError):
    pass


class Transformer:
    get_feature_names_out: Callable[..., Any]

    def __setattr__(self, name: str, value: Any) -> None:
        # The first fit would exhaust a generator, and later fits would see no items.
        super().__setattr__(name, materialize_iterators(value))

    @classmethod
    def _get_defaults(cls) -> dict[str, Any]:
        return {name: parameter.default for name, parameter in inspect.signature(cls).parameters.items()}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, by name."""
        return {name: getattr(self, name) for name in self._get_defaults()}

    def set_params(self, **params: Any) -> "Self":
        """Changes the constructor's arguments, and returns self."""
        if unknown := params.keys() - self._get_defaults().keys():
            raise ValueError(f"{type(self).__name__} has no parameter {min(unknown)!r}")
        for name, value in params.items():
            setattr(self, name, value)
        return self

    def set_output(self, *, transform: Literal["default", "pandas", "polars"] | None = None) -> "Self":
        """Selects the container that `transform` and `fit_transform` return, and returns self."""
        if transform not in (None, "default", "pandas", "polars"):
            raise ValueError(f"transform must be 'default', 'pandas', 'polars' or None, not {transform!r}")
        if transform is not None:
            # `sklearn.base.clone` copies the attribute of this name.
            self._sklearn_output_config = {"transform": transform}
        return self

    def _wrap_output(self, result: Tensor, X: Tensor, rows: slice) -> Tensor:
        """`result`, which comes from `rows` of `X`, in the container of `set_output` or `sklearn.set_config`."""
        sklearn = sys.modules.get("sklearn")
        global_container = sklearn.get_config().get("transform_output", "default") if sklearn else "default"
        container = getattr(self, "_sklearn_output_config", {}).get("transform", global_container)
        if container == "default":
            return result
        library, names = importlib.import_module(container), self.get_feature_names_out()
        if container == "polars":
            return library.DataFrame(to_numpy(result), schema=names.tolist(), orient="row")
        index = X.index[rows] if isinstance(X, library.DataFrame) else None
        return library.DataFrame(to_numpy(result), index=index, columns=names, copy=False)

    def __repr__(self) -> str:
        def format_value(value: object) -> str:
            return text if len(text := repr(value)) <= 40 else "..."

        params = self.get_params()
        changed = [name for name, default in self._get_defaults().items() if repr(params[name]) != repr(default)]
        return f"{type(self).__name__}({', '.join(f'{name}={format_value(params[name])}' for name in changed)})"

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags, TransformerTags

        return Tags(None, TargetTags(required=False), TransformerTags(preserves_dtype=["float32"]))
