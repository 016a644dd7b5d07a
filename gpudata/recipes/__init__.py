"""A dataset, its ops and its loader's options as frozen data, which flags and TOML files spell alike."""
