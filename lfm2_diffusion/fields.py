"""How requests and config files alike read a null."""

from pydantic import BaseModel, model_validator


class NullIsDefault(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: object) -> object:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields
