"""Tables: `reading` gives columns, `inference` a schema, and `conversion` applies it. Only they import pyarrow."""
