//! The CubeCL streams of a device.
//!
//! CubeCL's default policy gives each thread a stream with its own memory pool, and orders only the first write to a
//! buffer across streams. So dspk binds its clients to fixed streams, whatever the policy of the process is.

use cubecl::prelude::Client;
use cubecl_environment::stream::StreamId;

/// The stream of a device that dspk opens.
pub(crate) const MAIN_STREAM: StreamId = StreamId { value: 0 };

const SIDE_STREAM_COUNT: usize = 8;

/// No thread is assigned an ID this high. CubeCL reduces IDs modulo its 128 streams, which threads take from 0 up.
const LAST_SIDE_STREAM: u64 = (1 << 40) + 127;

pub(crate) fn get_side_stream(index: usize) -> StreamId {
    StreamId { value: LAST_SIDE_STREAM - (index % SIDE_STREAM_COUNT) as u64 }
}

/// A device's clients, each bound to one stream.
#[derive(Clone)]
pub(crate) struct Streams {
    main: (StreamId, Client),
    side: [(StreamId, Client); SIDE_STREAM_COUNT],
}

impl Streams {
    pub fn new(client: &Client, main_stream: StreamId) -> Self {
        let bind_client = |stream| {
            let mut client = client.clone();
            // SAFETY: this is equivalent to calling the client inside `stream.executes`, which is safe.
            unsafe { client.set_stream(stream) };
            (stream, client)
        };
        Self { main: bind_client(main_stream), side: std::array::from_fn(|index| bind_client(get_side_stream(index))) }
    }

    /// The side stream that this thread is running on, or else the main stream.
    pub fn get_current(&self) -> &(StreamId, Client) {
        let current = StreamId::current();
        self.side.iter().find(|(stream, _)| *stream == current).unwrap_or(&self.main)
    }
}
