"""The device forms of the codecs."""
