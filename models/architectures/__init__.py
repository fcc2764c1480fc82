"""The three architectures.

Token ids are `[rows, tokens]`. An `attention_mask` is 1 for tokens and 0 for padding, on either side. `segment_ids`
number the documents packed into a row, and are negative for padding. Outputs are zero in the padding.
"""

from .decoder import Decoder
from .encoder import Encoder
from .encoder_decoder import EncoderDecoder

type Architecture = Encoder | Decoder | EncoderDecoder

__all__ = ["Architecture", "Decoder", "Encoder", "EncoderDecoder"]
