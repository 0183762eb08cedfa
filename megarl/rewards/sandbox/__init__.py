"""Running untrusted Python programs.

`box` is the caller's side. The other modules run in the warden, which sees this folder and
nothing else of megarl: so imports are relative, and few, since it starts for each response.
"""
