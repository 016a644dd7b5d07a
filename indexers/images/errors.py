"""What is raised inside this package when some bytes give no picture."""


class BadPicture(Exception):
    """The cause alone. Whoever knows where the bytes came from makes a DataError of it."""

    advice = 'Replace or remove the picture, or pass on_error="skip" to go on without it.'
