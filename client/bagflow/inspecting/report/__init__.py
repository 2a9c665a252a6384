"""One bag as a self-contained HTML page. It imports numpy and matplotlib, so import it only where it is used."""
