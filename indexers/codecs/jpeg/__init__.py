"""Our decoder of sequential JPEGs, which gives libjpeg-turbo's pixels bit for bit. `decoder` is the way in."""
