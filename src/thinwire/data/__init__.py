"""Files and hub data sets to rows and token streams. Only `rows` and `hub` need the extra `hf`.

`formats` opens a file as records, `tables` turns a record into a row, and `reader` runs both over many files.
`corpus` makes tokens of the rows, and `rows` a data set.
"""

from thinwire.data.corpus import Corpus, write_tokens
from thinwire.data.source import Columns, Source, Task

__all__ = ["Columns", "Corpus", "Source", "Task", "write_tokens"]
