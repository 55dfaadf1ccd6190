import os,sys; os.environ["ORT_DISABLE_TELEMETRY"]="1"; sys.dont_write_bytecode=True
sys.path.insert(0,"/work/main/tests")
from models import *
from models import parse, run
def I(*v): return np.array(v,np.int64)
def F(v): return np.array(v,np.float32)
ONLY=sys.argv[1:]
def t(name,m,kws=({},),sizes=({"n":2,"t":3,"p":5},),feed=None,tol=1e-3):
    if ONLY and not any(name.startswith(o) for o in ONLY): return
    for kw in kws:
        try: r=layoutopt.optimize(m,**kw)
        except Exception as e: print("RAISE",name,kw,type(e).__name__,str(e)[:200]); continue
        res=[]
        for s in sizes:
            f=feeds_for(m,s); f.update(feed(s) if feed else {})
            try: w=run(m,f)
            except Exception as e: res.append(f"orig-fails({str(e)[-90:]})"); continue
            try: g=run(r.model,f)
            except Exception as e: res.append(f"BROKEN {s} {str(e)[-230:]}"); continue
            bad=[(a.shape,b.shape, float(np.abs(a.astype('d')-b).max()) if a.shape==b.shape else None) for a,b in zip(w,g) if a.shape!=b.shape or a.dtype!=b.dtype or not np.allclose(a,b,tol,tol,equal_nan=True)]
            res.append(f"WRONG {s} {bad}" if bad else "ok")
        try: onnx.checker.check_model(m,full_check=True)
        except Exception: pass
        else:
            try: onnx.checker.check_model(r.model,full_check=True)
            except Exception as e: res.append("INVALID "+str(e)[:150])
        print(name,kw,r.report.before.transposes,"->",r.report.after.transposes,"A" if "Attention" in ops(r.model) else "",res,flush=True)
