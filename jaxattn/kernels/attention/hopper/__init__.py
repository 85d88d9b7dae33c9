"""Warp-specialised attention in Gluon, for sm90."""
