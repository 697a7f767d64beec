//! Downloads one part of a snapshot, from the data centre's cache if possible.

use nullgate_gate::{Claim, EdgeResource, PART_TIMEOUT, PartError};
use nullgate_shared::protocol::format_snapshot_path;
use wasm_bindgen::prelude::*;
use worker::js_sys::{Object, Reflect, Uint8Array};
use worker::{Cache, Headers, Response, ResponseBody, Result, console_warn, web_sys};

use crate::isolate;
use crate::origin::call_origin;

const CHUNK_BYTES: u32 = 64 * 1024;

// The default reader returns 4 kB chunks, each a call into JavaScript, and reading the whole body copies it
// twice more. Either takes over twice the CPU time of a BYOB reader.
#[wasm_bindgen]
extern "C" {
    type ByteStream;
    #[wasm_bindgen(method, catch, js_name = getReader)]
    fn get_reader(this: &ByteStream, options: &Object) -> std::result::Result<ByteReader, JsValue>;

    type ByteReader;
    #[wasm_bindgen(method, catch, js_name = readAtLeast)]
    async fn read_at_least(
        this: &ByteReader,
        bytes: u32,
        buffer: Uint8Array,
    ) -> std::result::Result<JsValue, JsValue>;
}

/// The download of a snapshot part that one request has claimed.
pub struct Download {
    pub resource: String,
    pub claim: Claim,
}

impl Download {
    /// On failure, logs a warning and discards the resource's replica, unless the claim was superseded.
    pub async fn run(self) {
        let Err(error) = self.fetch().await else { return };
        isolate::with_state(|isolate| {
            if let Some(resource) = isolate.gate.get_claimed_resource(&self.resource, self.claim) {
                resource.fail_part(isolate::now());
                console_warn!("can't load the snapshot of {}: {error}", self.resource);
            }
        });
    }

    async fn fetch(&self) -> Result<()> {
        let path = format_snapshot_path(&self.resource, self.claim.position, self.claim.offset);
        // A named cache, unlike the default one, is not reachable through any public URL.
        let cache = Cache::open("nullgate".to_owned()).await;
        let key = isolate::with_state(|isolate| [&isolate.origin_url, path.as_str()].concat());
        let cached = if self.claim.use_cache { cache.get(&key, true).await } else { Ok(None) };
        if let Ok(Some(cached)) = &cached {
            return self.receive(cached).await;
        }
        let mut response = call_origin(&path, None, PART_TIMEOUT).await?;
        // `cached` is an error where the Cache API is unavailable.
        let copy = cached.is_ok().then(|| response.cloned()).transpose()?;
        self.receive(&response).await?;
        if let Some(copy) = copy {
            let cache_headers = Headers::from_iter([("cache-control", "max-age=3600")]);
            cache.put(&key, copy.with_headers(cache_headers)).await.ok();
        }
        Ok(())
    }

    async fn receive(&self, response: &Response) -> Result<()> {
        let ResponseBody::Stream(stream) = response.body() else {
            return Err("the response has no body".into());
        };
        let options = Object::new();
        Reflect::set(&options, &"mode".into(), &"byob".into())?;
        let reader = web_sys::ReadableStream::unchecked_ref::<ByteStream>(stream).get_reader(&options)?;

        let mut buffer = Uint8Array::new_with_length(CHUNK_BYTES);
        loop {
            let chunk = Reflect::get(&reader.read_at_least(CHUNK_BYTES, buffer).await?, &"value".into())?;
            let Some(chunk) = chunk.dyn_ref::<Uint8Array>().filter(|chunk| chunk.length() > 0) else { break };
            let fill = |destination: &mut [u8]| chunk.copy_to(destination);
            let is_complete =
                self.with_resource(|resource| resource.receive(chunk.length() as usize, fill))?;
            if is_complete {
                return Ok(());
            }
            buffer = Uint8Array::new(&chunk.buffer());
        }
        self.with_resource(EdgeResource::end_part)
    }

    fn with_resource<T>(
        &self,
        operation: impl FnOnce(&mut EdgeResource) -> std::result::Result<T, PartError>,
    ) -> Result<T> {
        let result = isolate::with_state(|isolate| {
            isolate.gate.get_claimed_resource(&self.resource, self.claim).map(operation)
        });
        result.ok_or("the claim on the part was superseded")?.map_err(|error| error.to_string().into())
    }
}
