"""The launches of each attention kernel family."""
