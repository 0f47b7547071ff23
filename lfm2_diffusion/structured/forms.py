"""An answer in JSON is written under a grammar that comes close to its schema, and then judged by the schema itself."""

import json
import re
from collections.abc import Sequence

from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.structured.loosening import can_hold_patterns, json_rule
from lfm2_diffusion.structured.patterns import Patterns
from lfm2_diffusion.structured.schema import MAX_DEPTH, normalised
from lfm2_diffusion.structured.spec import Form
from lfm2_diffusion.structured.validation import MAX_SECONDS, is_valid


def check_inline_schemas(lark: str) -> None:
    """A caller's `%json` reaches the parser as it stands, so it must keep the limits itself. Raises `ValueError`."""
    patterns = Patterns()
    for found in re.finditer(r"%json\s*(?=\{)", lark):
        try:
            schema, _ = json.JSONDecoder().raw_decode(lark, found.end())
        except json.JSONDecodeError:  # it is within a literal, or else the parser refuses it
            continue
        if not can_hold_patterns(normalised(schema, patterns), patterns):
            raise ValueError("A %json has too many or too large patterns on one string. Send it as a schema.")


class Forms:
    def __init__(self, field: str, forms: Sequence[Form]) -> None:
        """Raises `ValueError`."""
        self._field, self._forms, self._patterns = field, forms, Patterns()
        self._schemas = [(form.lead, normalised(json.loads(form.schema), self._patterns)) for form in forms]

    def lark(self) -> str:
        options = (
            " ".join(filter(None, (lead and json.dumps(lead), f"form{place}", closing and json.dumps(closing))))
            for place, (_, lead, _, closing) in enumerate(self._forms)
        )
        rules = (f"form{place}: {json_rule(schema, self._patterns)}" for place, (_, schema) in enumerate(self._schemas))
        return "\n".join([f"start: {' | '.join(options)}", *rules])

    def is_valid(self, text: str) -> bool:
        """Raises `RequestError`."""
        trimmed = ((lead.rstrip(), schema) for lead, schema in self._schemas)  # as the text after a lead may be
        forms = [(text.removeprefix(lead), schema) for lead, schema in trimmed if text.startswith(lead)]
        try:
            return is_valid(forms, self._patterns)
        except TimeoutError:
            cause = f"takes more than the limit of {MAX_SECONDS:g} seconds"
        except RecursionError:
            cause = f"goes deeper than the limit of {MAX_DEPTH} levels"
        raise RequestError(
            self._field, f"The {self._field} cannot be honoured: checking the answer against it {cause}."
        )
