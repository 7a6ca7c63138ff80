/* Protection domains and memory regions. */
#include "model.h"

#include <sys/mman.h>

EXPORT struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	LOCKED;
	int error = refusal("ibv_alloc_pd", context);

	if (error)
		return fail(error);
	struct pd *pd = make(sizeof(*pd));

	pd->ibv = (struct ibv_pd){ context, new_handle() };
	LINK(context_of(context)->pds, pd);
	context_of(context)->children++;
	return &pd->ibv;
}

EXPORT int ibv_dealloc_pd(struct ibv_pd *ibv)
{
	struct pd *pd = (struct pd *)ibv;
	LOCKED;

	if (pd->users || pd->mrs)
		return EBUSY;
	context_of(ibv->context)->children--;
	UNLINK(context_of(ibv->context)->pds, pd);
	unmake(pd);
	return 0;
}

bool is_mapped(void *start, size_t len)
{
	uintptr_t into_page = (uintptr_t)start % getpagesize();

	return !msync((char *)start - into_page, len + into_page, MS_ASYNC);
}

EXPORT struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *ibv, void *start, size_t len, uint64_t iova, unsigned access)
{
	static uint32_t next_key = 0x1000;
	struct pd *pd = (struct pd *)ibv;
	LOCKED;
	int error = refusal("ibv_reg_mr", ibv->context);

	if (error || model.low_memlock)
		return fail(error ?: ENOMEM);
	if (!len || iova != (uintptr_t)start || (access & IBV_ACCESS_REMOTE_WRITE && !(access & IBV_ACCESS_LOCAL_WRITE)))
		return fail(EINVAL);
	if (!is_mapped(start, len))
		return fail(EFAULT);
	struct mr *mr = make(sizeof(*mr));

	next_key += 0x101;
	mr->ibv = (struct ibv_mr){ ibv->context, ibv, start, len, .lkey = next_key, .rkey = next_key };
	mr->access = access;
	if (access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE))
		tally("remote access");
	LINK(pd->mrs, mr);
	return &mr->ibv;
}

EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t len, int access)
{
	return ibv_reg_mr_iova2(pd, start, len, (uintptr_t)start, access);
}

EXPORT int ibv_dereg_mr(struct ibv_mr *ibv)
{
	struct mr *mr = (struct mr *)ibv;
	LOCKED;

	UNLINK(((struct pd *)ibv->pd)->mrs, mr);
	unmake(mr);
	return 0;
}

bool may_access(struct pd *pd, const struct ibv_sge *sge, unsigned access)
{
	EACH(struct mr, mr, pd->mrs) {
		uint64_t offset = sge->addr - (uintptr_t)mr->ibv.addr;

		if (mr->ibv.lkey == sge->lkey)
			return offset <= mr->ibv.length && sge->length <= mr->ibv.length - offset &&
			       (mr->access & access) == access;
	}
	return false;
}
