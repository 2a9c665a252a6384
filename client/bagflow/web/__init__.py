"""The live page of `bagflow web`: `watching` asks the mesh, `views` answer the browser, and `charts` draw."""
