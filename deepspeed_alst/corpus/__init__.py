"""This package turns data files into packed rows of tokens.

The data passes through these modules, in this order:

1. `sources` and `folders` decide which files and data sets are read.
2. `files` and `tables` read them as records.
3. `examples` recognizes each record's layout: token ids, text, a prompt with its completion, or a chat.
4. `encode` turns an example into documents of token ids and labels. For a chat, `chats`, `replies` and `template` find
   the text that the model would have to generate, and `images` expands its images and videos.
5. `build` runs step 4 on all cores.
6. `cache` writes the documents to disk and packs them into rows, which `packing` and `mixture` serve to training.
"""
