from .store.errors import EigenslideError as EigenslideError
