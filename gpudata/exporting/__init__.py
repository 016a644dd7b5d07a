"""Writing a dataset to a folder, as parts that can be written anywhere and in any order.

`api` checks the call, and `driver` takes the steps in order. `planning` tries a few samples to find the `schema` and to
cut the export into parts. For each part, a task in `job` reads chunks of samples from the `feed`, has `encoding` turn
them into bytes, and puts the files in place under the export's `claim`.
"""
