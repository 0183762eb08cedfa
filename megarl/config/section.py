"""What every section of the settings is made of."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _or_one(kind: type) -> BeforeValidator:
    """Lets a list setting take a single value of this kind."""

    def as_list(value: Any) -> Any:
        return [value] if isinstance(value, kind) else value

    return BeforeValidator(as_list)


Count = Annotated[int, Field(gt=0)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Files = Annotated[list[str], _or_one(str)]
Steps = Annotated[list[Count], _or_one(int)]
Auto = Literal["auto"]


class Section(BaseModel):
    """A frozen group of settings, which refuses unknown keys and values of another type."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)
