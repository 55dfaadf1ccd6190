from h import *
R=({"rewrite_ops":True,"skip_rewrite":["swap-matmul"]},)
S=[dict(n=2,t=3,p=5),dict(n=1,t=1,p=1),dict(n=0,t=3,p=5),dict(n=2,t=0,p=5),dict(n=2,t=3,p=0)]
T="Transpose<perm=[0,2,1,3]>"
def dec(name,mask=None,ty="float",feed=None,sizes=S[:2],kws=R,guard=False,**w):
    ms=f", {ty}{mask} m" if mask else ""
    add="Add(l,m)" if mask or "m" in w else "Identity(l)"
    g="i=IsNaN(s0) s=Where(i,z,s0)" if guard else "s=Identity(s0)"
    t(name,parse(f"""({ty}[n,t,2,4] q,{ty}[n,p,2,8] kv{ms}) => ({ty}[n,t,2,4] y){{ k,v=Split<axis=3,num_outputs=2>(kv)
    a={T}(q) b=Transpose<perm=[0,2,3,1]>(k) c={T}(v) l=MatMul(a,b) l2={add} s0=Softmax(l2) {g} o=MatMul(s,c) y={T}(o)}}""",23,10,z=F(0),**w),kws,sizes,feed)
dec("nomask",sizes=S); dec("nomask full",sizes=S,kws=({"rewrite_ops":True},))
for m in("[p]","[1]","[t,p]","[t,1]","[2,t,p]","[1,t,p]","[n,1,1,p]","[n,1,t,p]","[1,2,1,1]","[1,1,t,p]"): dec("mask"+m,m)
dec("f16",ty="float16")
lo=np.finfo('f').min
for g in(0,1):
  for v in(lo,-np.inf,-1e9,-1e4,-1e30,np.inf,np.nan):
    def fd(s):
        m=np.zeros((s['t'],s['p']),'f'); m[0]=v; m[-1,0]=v; return {"m":m}
    dec(f"row {v} g{g}","[t,p]",feed=fd,guard=g,sizes=S[:1])
dec("scalarmask",m=F(1))
def cache(name,att="a=Attention(qt,nk,nv)",extra="",outs="",opset=23,sizes=S,**w):
    t(name,parse(f"""(float[n,t,4,4] q,float[n,t,2,4] k,float[n,t,2,4] v,float[n,2,p,4] pk,float[n,2,p,4] pv{extra})=>(float[n,t,4,4] y{outs}){{
    qt={T}(q) kt={T}(k) vt={T}(v) nk=Concat<axis=2>(pk,kt) nv=Concat<axis=2>(pv,vt) {att} y={T}(a)}}""",opset,10,**w),({},),[dict(s,s=s['t']+s['p']) for s in sizes])
cache("cache"); cache("cache outs",outs=",float[n,2,s,4] nk,float[n,2,s,4] nv")
cache("cache mask","a=Attention(qt,nk,nv,m)",",float[t,s] m")
cache("cache bool","a=Attention(qt,nk,nv,m)",",bool[t,s] m",sizes=S[:2])
cache("cache qk","a,,,z=Attention<qk_matmul_output_mode=3>(qt,nk,nv)",outs=",float[n,4,t,s] z",sizes=S[:2])
cache("cache twice","a1=Attention(qt,nk,nv) a=Attention(a1,nk,nv)",sizes=S[:2])
cache("cache if",f"a=If(c)<then_branch=g1()=>(float[n,4,t,4] u){{u=Attention(qt,nk,nv)}},else_branch=g2()=>(float[n,4,t,4] w){{w=Relu(qt)}}>",",bool c",outs=",float[n,2,s,4] nk",sizes=S[:2])
cache("cache shape","h=Shape<start=2,end=3>(nk) h2=Shape<start=2,end=3>(qt) hh=Concat<axis=0>(h2,h) m=ConstantOfShape(hh) a=Attention(qt,nk,nv,m)",sizes=S[:2])
cache("cache shapeout","h=Shape(nk) a=Attention(qt,nk,nv)",outs=",int64[4] h",sizes=S[:2])
cache("cache shapetwice","h=Shape(nk) hv=Shape(nv) a=Attention(qt,nk,nv)",outs=",int64[4] h,int64[4] hv",sizes=S[:2])
for at in("","<is_causal=1>","<softcap=2.0>"):
  t("plain"+at,parse(f"(float[n,t,4,4] q,float[n,p,2,4] k,float[n,p,2,6] v)=>(float[n,t,4,6] y){{a={T}(q) b={T}(k) c={T}(v) o=Attention{at}(a,b,c) y={T}(o)}}",23,10),sizes=S[:2])
t("plain presents",parse(f"(float[n,t,4,4] q,float[n,p,2,4] k,float[n,p,2,6] v)=>(float[n,t,4,6] y,float[n,2,p,4] pk,float[n,2,p,6] pv){{a={T}(q) b={T}(k) c={T}(v) o,pk,pv=Attention(a,b,c) y={T}(o)}}",23,10),sizes=S[:2])
for at,d in(("",4),("<interleaved=1>",4),("<rotary_embedding_dim=4,num_heads=2>",2),("",2),("<rotary_embedding_dim=4,num_heads=2>",4)):
  for op,args in(("RotaryEmbedding","c,s,i"),("com.microsoft.RotaryEmbedding","i,c,s")):
    t(f"rot {op}{at}{d}",parse(f"(float[n,t,2,8] q,int64[n,t] i)=>(float[n,t,2,8] y){{a={T}(q) o={op}{at}(a,{args}) y={T}(o)}}",23,10,MICROSOFT,c=(9,d),s=(9,d)),sizes=S[:4])
