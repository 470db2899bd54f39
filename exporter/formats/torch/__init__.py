"""Reads `torch.save` files without torch, and without running anything that they name.

Such a file is a zip that holds one pickle and the storage of each tensor. The reader is written in
Python, so its speed comes from what it steps over (`bulk`), and its flat memory from what it
forgets (`memo`). The index stores where each sample lies, so one opens without a walk through the
file. The zip's checksums serve as the file's fingerprint, which shows that it was only copied.

    in the file                                          read as
    subclasses of dict and list, deque, set              a dict or a list, without attributes
    a sample or its metadata that is an object           a dict of its attributes
    numpy scalars, arrays and tensors of no dimension    a number or a string
    an enum member                                       its value, or its name if pickled by name
    a list that starts with 25 numbers or 200 strings    LazyList, with an exact length
    1,000 objects or more, in a sample over 32 MiB       LazyList
    text or bytes over 4,096                             LazyText, LazyBytes
    arrays and tensors                                   LazyArray; bfloat16 loads as float32
    anything else                                        Placeholder: a name, arguments and state
"""
