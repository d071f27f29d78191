//! Sums across GPUs, by NCCL, which is looked for at run time. It takes several GPUs to test this file.

use std::ffi::c_int;
use std::ptr::{null_mut, without_provenance, without_provenance_mut};

use candle_core::{Error, Result, bail};
use cudarc::driver::CudaStream;
use cudarc::nccl::result::{self, NcclError};
use cudarc::nccl::sys::{self, ncclDataType_t::ncclFloat32, ncclRedOp_t::ncclSum};

use super::Sum;

pub struct Communicator(sys::ncclComm_t);

// SAFETY: any thread may use a communicator, if no other does meanwhile.
unsafe impl Send for Communicator {}
// SAFETY: sums are queued only under the lock of the GPU's queue, and its error may be asked for at any time.
unsafe impl Sync for Communicator {}

fn failure(what: &str, NcclError(status): NcclError) -> Error {
    Error::msg(format!("NCCL failed to {what}: {status:?} (NCCL_DEBUG=WARN says more)"))
}

impl Communicator {
    /// One for each of the first `count` GPUs, in their primary contexts, which are the ones that cudarc uses too.
    pub fn group(count: usize) -> Result<Vec<Self>> {
        // SAFETY: this only loads the library. Without it, cudarc's other functions would panic.
        if !unsafe { sys::is_culib_present() } {
            bail!(
                "several GPUs need NCCL: put libnccl.so, or a link of that name to libnccl.so.2, on the library path"
            );
        }
        let (mut handles, devices) = (vec![null_mut(); count], Vec::from_iter(0..count as c_int));
        // SAFETY: both lists have `count` entries.
        unsafe { result::comm_init_all(handles.as_mut_ptr(), count as c_int, devices.as_ptr()) }
            .map_err(|error| failure("connect the GPUs", error))?;
        Ok(handles.into_iter().map(Self).collect())
    }

    /// Queues it on the stream, which may be recording a graph.
    pub fn sum(&self, Sum { from, to, floats }: Sum, stream: &CudaStream) -> Result<()> {
        let (from, to) = (without_provenance(from as usize), without_provenance_mut(to as usize));
        // SAFETY: both addresses are of live allocations on this GPU that hold so many floats.
        unsafe {
            result::all_reduce(from, to, floats as usize, ncclFloat32, ncclSum, self.0, stream.cu_stream().cast())
        }
        .map(drop)
        .map_err(|error| failure("start a sum", error))
    }

    /// Fails if a sum that is under way can't end.
    pub fn check(&self) -> Result<()> {
        let mut status = sys::ncclResult_t::ncclSuccess;
        // SAFETY: the communicator is live.
        let asked = unsafe { sys::ncclCommGetAsyncError(self.0, &raw mut status) };
        asked.result().and(status.result()).map(drop).map_err(|error| failure("sum", error))
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: it is ended once. Unlike destroying it, this doesn't wait for ranks that may have failed.
        drop(unsafe { result::comm_abort(self.0) });
    }
}
