from .contract.errors import InputError as InputError
