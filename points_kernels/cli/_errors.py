"""The one failure that is reported without a traceback."""


class UserError(Exception):
    """Something that the user can put right. Anything else is a bug, and keeps its traceback."""
