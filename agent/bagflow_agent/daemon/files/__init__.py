"""How agents get the listings and files of a bag's home. Clients use `words`, `access` and `disk` too."""
