"""Reading: selection -> plan -> locate -> fetch -> decode -> gather."""
