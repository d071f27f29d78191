"""Pictures for the tests and their fixtures."""

import base64
import io

from PIL import Image


def pattern(width, height):
    """Gradients and hard edges, which crates/model/tests/towers.rs draws too."""
    values = (
        (x * (3 + channel) + y * (7 - 2 * channel) + 90 * ((x // 5 + y // 3 + channel) % 3)) % 256
        for y in range(height)
        for x in range(width)
        for channel in range(3)
    )
    return Image.frombytes("RGB", (width, height), bytes(values))


def save(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(data, type="image/png"):
    return f"data:{type};base64,{base64.b64encode(data).decode()}"
