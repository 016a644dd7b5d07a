"""What is raised inside this package when some bytes give no picture."""


class BadPicture(Exception):
    """The cause alone. Whoever knows where the bytes came from makes a DataError of it."""

    advice = 'Replace or remove the picture, or go on without it: open and load with on_error="skip".'
