"""Fields from texts. A value is a span of its text, one of the field's options, or null."""
